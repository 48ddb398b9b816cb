"""On the native path, nothing about how a request is run may change a bit of its reply."""

import pytest
import torch

from engine.backends.cpu import _native
from tests.support import models
from tests.support.cases import also_quick
from tests.support.families import HYBRIDS, model_of
from tests.support.gguf_files import SHAPE, TYPES, write_gguf
from tests.support.models import Reply, all_logits, random_tokens, save_model
from tests.support.nanochat import save_run

pytestmark = pytest.mark.slow
PROMPTS = [random_tokens(length, seed=length) for length in (1, 16, 47, 250, 257, 530)]


def ask(engine, prompt, **fields):
    return Reply(engine, prompt, top_logprobs=3, seed=5, max_tokens=60, ignore_eos=True, **fields)


def engine_for(tiny, **options):
    """Each start packs the weights afresh, so calibration must not depend on the threads either."""
    return models.engine_for(**{"threads": 2} | tiny | options, weights_cache_mb=0)


@pytest.fixture(scope="module", params=also_quick(["llama", "int8", "q4_0", *HYBRIDS, "nanochat"], "llama"))
def tiny(request, tmp_path_factory):
    """The options that load a model."""
    folder = tmp_path_factory.mktemp("model")
    match request.param:
        case "nanochat":
            return {"model": save_run(folder), "precision": "w8a8"}
        case "q4_0":
            return {"model": write_gguf(folder / "model.gguf", models.random_model(**SHAPE), TYPES.Q4_0)}
        case "int8":
            return {"model": save_model(folder, model_of("llama")), "precision": "int8"}
    return {"model": save_model(folder, model_of(request.param)), "precision": "w8a8"}


@pytest.fixture(scope="module")
def alone(tiny):
    with engine_for(tiny, threads=1, draft_tokens=0) as engine:
        return [ask(engine, prompt).bits() for prompt in PROMPTS]


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_chunks_and_threads(tiny, instruction_set):
    def logits(chunk, threads):
        return all_logits(
            engine_for(tiny, instruction_set=instruction_set, threads=threads), PROMPTS[-1], chunk
        )

    whole = logits(240, 1)
    for chunk, threads in ((1, 2), (3, 3), (37, 2)):
        assert torch.equal(logits(chunk, threads), whole)


def test_batched(tiny, alone):
    engine = engine_for(tiny)
    replies = [ask(engine, prompt) for prompt in PROMPTS]
    with engine:
        assert [reply.bits() for reply in replies] == alone


def test_cached(tiny, alone):
    with engine_for(tiny) as engine:
        ask(engine, PROMPTS[-1][:400]).wait()
        reply = ask(engine, PROMPTS[-1])
        assert reply.bits() == alone[-1]
    assert reply.cached_tokens() == 400


def test_preempted(tiny, alone):
    engine = engine_for(tiny, blocks=40)
    replies = [ask(engine, prompt) for prompt in PROMPTS]
    with engine:
        assert [reply.bits() for reply in replies] == alone
        assert engine.stats().preemptions > 0


def test_from_the_disk(tiny, alone, tmp_path):
    for cached_tokens in (0, 528):
        with engine_for(tiny, cache_dir=str(tmp_path)) as engine:
            reply = ask(engine, PROMPTS[-1])
            assert (reply.bits(), reply.cached_tokens()) == (alone[-1], cached_tokens)


def test_among_several_choices(tiny, alone):
    with engine_for(tiny) as engine:
        reply = ask(engine, PROMPTS[3], choices=3)
        assert reply.bits(0) == alone[3]
        assert len({tuple(reply.tokens(choice)) for choice in range(3)}) == 3


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1.3, "frequency_penalty": 0.5}])
def test_drafted(tiny, fields):
    with engine_for(tiny, draft_tokens=0) as engine:
        expected = [ask(engine, prompt, **fields) for prompt in PROMPTS]
        predictions = [[7 if at % 19 == 18 else t for at, t in enumerate(e.tokens())] for e in expected]
    engine = engine_for(tiny, max_batch=2, blocks=40)
    replies = [
        ask(engine, p, prediction=guess, **fields) for p, guess in zip(PROMPTS, predictions, strict=True)
    ]
    with engine:
        assert [reply.bits() for reply in replies] == [reply.bits() for reply in expected]
    outputs = [output for reply in replies for output in reply.outputs()]
    assert sum(output.accepted for output in outputs) > 100
    assert any(output.rejected for output in outputs)


def test_the_torch_path_batches_caches_and_preempts_to_the_same_tokens(tiny):
    with engine_for(tiny, precision="float32", threads=1) as engine:
        expected = [ask(engine, prompt, temperature=0).tokens() for prompt in PROMPTS]
    engine = engine_for(tiny, precision="float32", threads=1, blocks=44)
    replies = [ask(engine, prompt, temperature=0) for prompt in PROMPTS for _ in range(2)]
    with engine:
        assert [reply.tokens() for reply in replies] == [tokens for tokens in expected for _ in range(2)]
        assert engine.stats().preemptions > 0
    assert any(reply.cached_tokens() for reply in replies)


def test_rows_with_different_penalties_and_logprobs_in_one_batch(tiny):
    ways = [
        {"top_logprobs": 2, "repetition_penalty": 1.3},
        {"top_logprobs": 5, "logit_bias": {7: 4, 9: -2}, "frequency_penalty": 0.7},
        {"top_logprobs": 2, "no_repeat_ngram_size": 2, "repetition_penalty": 0.8, "repeat_last_n": -1},
        {},
    ]

    def submit(engine, fields):
        return Reply(engine, PROMPTS[2], seed=5, max_tokens=40, ignore_eos=True, **fields)

    with engine_for(tiny) as engine:
        expected = [submit(engine, fields).bits() for fields in ways]
    engine = engine_for(tiny)
    replies = [submit(engine, fields) for fields in ways]
    with engine:
        assert [reply.bits() for reply in replies] == expected

"""Overlapped steps, on the native kernels, where any change to a reply shows in its bits."""

import math
import queue
import random

import pytest
import torch

from engine import Failed, GrammarCompiler, Request, Sampling
from engine.batch import Batch
from engine.sequence import FIRST_PLACEHOLDER
from tests.support.families import model_of
from tests.support.models import Reply, engine_for, random_tokens, save_model
from tests.support.nanochat import ids_of, save_run
from tests.support.puppets import script
from tests.support.serving import eventually

SHARED = random_tokens(48)


def random_request(dice, grammar):
    """A prompt, and the fields of a `Reply`."""
    prompt = SHARED[: dice.choice([0, 15, 16, 32, 48])] + random_tokens(
        dice.randint(1, 30), dice.randrange(9)
    )
    request = {"owner": dice.choice("abc")} | dice.choice(
        [{}, {}, {"grammar": grammar}, {"context_shift_keep": 4}, {"scores_prompt": True}]
    )
    fields = {"seed": dice.randrange(99), "max_tokens": dice.choice([1, 2, 17, 40, 90]), "top_logprobs": 1}
    fields |= dice.choice(
        [{}, {"temperature": 0}, {"frequency_penalty": 1.0}, {"stop": ["e"]}, {"choices": 3}, {"top_p": 0.5}]
    )
    return prompt, fields | {"request": request, "end_tokens": frozenset(range(10, 18))}


def outcome(reply, choices):
    outputs = [output for choice in range(choices) for output in reply.outputs(choice)]
    return [
        (each.token, each.text, each.own_logprob, each.prompt_logprobs, each.finish_reason)
        for each in outputs
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", ["llama", "ministral", "lfm2"])
def test_no_mix_of_requests_and_preemptions_changes_a_bit(tmp_path, case, seed):
    folder = save_model(tmp_path, model_of(case))

    def run(**options):
        dice, engine = random.Random(seed), engine_for(folder, precision="int8", context=96, **options)
        grammar = GrammarCompiler(engine.model.tokenizer, engine.model.vocab_size, ()).compile(
            "start: /[a-f]{9} ok/"
        )
        requests = [random_request(dice, grammar) for _ in range(40)]
        with engine:
            replies = [Reply(engine, prompt, **fields) for prompt, fields in requests]
            pairs = zip(replies, requests, strict=True)
            outcomes = [outcome(reply, fields.get("choices", 1)) for reply, (_, fields) in pairs]
            assert engine.stats()[:3] == (0, 0, 0)
        return engine, outcomes

    _, expected = run(draft_tokens=0)
    for options in ({"draft_tokens": 0}, {"max_batch": 4, "blocks": 11, "states": 6}):
        engine, outcomes = run(overlaps=True, **options)
        assert outcomes == expected
        assert engine.overlapping.placeholders > 200
    assert engine.stats().preemptions > 0


def test_a_step_is_launched_before_the_last_ones_token_is_sent(tiny):
    engine, happened = engine_for(tiny, overlaps=True, draft_tokens=0), []
    forward = engine.runner.forward
    engine.runner.forward = lambda spans: happened.append("forward") or forward(spans)
    request = Request(prompts=[[5]], sampling=Sampling(max_tokens=3, ignore_eos=True))
    engine.submit(request, lambda event: happened.append(type(event).__name__))
    with engine:
        eventually(lambda: happened.count("Output") == 3)
    assert happened == ["Started", "forward", "forward", "Output", "forward", "Output", "Output"]


def test_steps_draft_while_that_pays_and_overlap_otherwise(tiny):
    with engine_for(tiny, draft_tokens=0) as engine:
        expected = Reply(engine, SHARED, seed=1, max_tokens=120, ignore_eos=True).tokens()
    with engine_for(tiny, overlaps=True) as engine:
        reply = Reply(engine, SHARED, seed=1, max_tokens=120, ignore_eos=True, prediction=expected[:60])
        assert reply.tokens() == expected
    assert sum(output.accepted for output in reply.outputs()) > 40
    assert engine.overlapping.placeholders > 40


@pytest.mark.parametrize("case", ["llama", "lfm2"])
def test_a_block_that_a_reply_fills_last_is_found_by_the_next_turn(tmp_path, case):
    with engine_for(save_model(tmp_path, model_of(case)), overlaps=True, draft_tokens=0) as engine:
        reply = Reply(engine, SHARED[:20], max_tokens=13, ignore_eos=True).tokens()
        assert Reply(engine, [*SHARED[:20], *reply, 5], max_tokens=1).cached_tokens() == 32


def test_a_calculators_result_is_what_the_next_step_reads(tmp_path):
    text = "<|python_start|>6*7<|python_end|><|output_start|>{}<|output_end|>."
    engine = engine_for(save_run(tmp_path, n_layer=2), overlaps=True, draft_tokens=0)
    fed_back, feed_back = [], engine.runner.feed_back
    engine.runner.feed_back = lambda tokens: fed_back.extend(tokens.tolist()) or feed_back(tokens)
    forward = script(engine, text.format(99)).runner.forward
    engine.runner.forward = lambda spans: forward(
        Batch([each._replace(tokens=[5] * len(each.tokens)) for each in spans])
    )
    with engine:
        assert (
            Reply(engine, SHARED, temperature=0).tokens() == fed_back == ids_of(text.format(42) + "<|bos|>")
        )


def test_a_request_that_is_cancelled_with_a_token_in_flight_frees_everything(tiny):
    with engine_for(tiny, overlaps=True, draft_tokens=0) as engine:
        events = queue.Queue()
        job = engine.submit(Request(prompts=[[5]], choices=2, sampling=Sampling(ignore_eos=True)), events.put)
        for _ in range(9):
            events.get(timeout=30)
        job.cancel()
        eventually(lambda: engine.stats()[:3] == (0, 0, 0))
        assert len(Reply(engine, [5], max_tokens=3, ignore_eos=True).tokens()) == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["forward", "sampling", "not finite", "out of memory"])
@pytest.mark.parametrize("length", [12, 16, 17])
def test_a_fault_in_an_overlapped_step_fails_one_request_and_spoils_no_cache(tiny, tmp_path, fault, length):
    prompts = [random_tokens(10, seed) for seed in range(3)]

    def ask_all(engine):
        replies = [
            Reply(engine, prompt, top_logprobs=1, seed=1, max_tokens=30, ignore_eos=True)
            for prompt in prompts
        ]
        with engine:
            return [reply.wait() for reply in replies]

    def next_turns(**options):
        with engine_for(tiny, **options) as engine:
            turns = [prompt + reply.tokens() for prompt, reply in zip(prompts, expected, strict=True)]
            return [Reply(engine, turn, top_logprobs=1, seed=1, max_tokens=2).bits() for turn in turns]

    expected = ask_all(engine_for(tiny))
    engine = engine_for(tiny, overlaps=True, draft_tokens=0, cache_dir=str(tmp_path))
    forward, sample, steps = engine.runner.forward, engine.runner.sample, []

    def is_due(span):
        return span.sequence.tokens[:10] == prompts[2] and span.end == length

    def faulty_forward(spans):
        steps.append(spans)
        if any(map(is_due, spans)) and fault in ("forward", "out of memory"):
            raise torch.OutOfMemoryError if fault == "out of memory" else ZeroDivisionError
        logits = forward(spans)
        if fault == "not finite":
            logits[[row for row, span in enumerate(spans) if is_due(span)]] = math.nan
        return logits

    engine.runner.forward = faulty_forward
    if fault == "sampling":
        engine.runner.sample = lambda *given: 1 / 0 if any(map(is_due, steps[-1])) else sample(*given)
    *sound, faulty = ask_all(engine)
    assert any(span.tokens[0] <= FIRST_PLACEHOLDER for spans in steps for span in spans if is_due(span))
    assert [reply.bits() for reply in sound] == [reply.bits() for reply in expected[:2]]
    assert isinstance(faulty.events[-1], Failed)
    assert ("Lower --cache-mb" in faulty.events[-1].message) == (fault == "out of memory")
    assert next_turns(cache_dir=str(tmp_path)) == next_turns()


def test_a_fault_in_a_gpu_kernel_stops_the_engine_so_that_it_is_restarted(tiny):
    def faulty(_):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    with engine_for(tiny, overlaps=True) as engine:
        engine.runner.forward = faulty
        assert Reply(engine, [5]).wait().events[-1].cause == "engine_stopped"
        assert not engine.healthy

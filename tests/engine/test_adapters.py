"""Adapters that share an engine share its steps, and nothing else."""

import pytest

from tests.support.adapters import save_adapter
from tests.support.families import model_of
from tests.support.models import Reply, engine_for, random_tokens, save_model
from tests.support.puppets import record_steps

pytestmark = pytest.mark.slow
PROMPT = random_tokens(70)
WAYS = {
    "plain": {},
    "dora": {"use_dora": True, "r": 12},
    "grown": {"resize": 450, "modules_to_save": ["input_layernorm"]},
}
MODELS = range(1 + len(WAYS))


def ask(engine, adapter, **fields):
    return Reply(
        engine, PROMPT, model_index=adapter, top_logprobs=3, seed=5, max_tokens=40, ignore_eos=True, **fields
    )


@pytest.fixture(scope="module", params=["mistral", "qwen3.5"])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "base", model_of(request.param))
    for seed, (name, options) in enumerate(WAYS.items()):
        save_adapter(folder / name, folder / "base", seed, **options)
    return {"model": folder / "base", "adapter": tuple(str(folder / name) for name in WAYS), "threads": 2}


@pytest.fixture(scope="module")
def alone(shared):
    """Each from an engine that holds no other adapter."""
    replies = []
    for adapters in [(), *((name,) for name in shared["adapter"])]:
        with engine_for(shared["model"], adapter=adapters, threads=1, draft_tokens=0) as engine:
            replies.append(ask(engine, len(adapters)).bits())
    assert len(set(map(str, replies))) == len(replies)
    return replies


@pytest.mark.parametrize("blocks", [None, 22])
def test_batched_and_preempted_with_the_same_bits(shared, alone, blocks):
    engine = engine_for(**shared, blocks=blocks)
    steps = record_steps(engine)
    replies = {adapter: ask(engine, adapter, choices=2) for adapter in (2, 0, 3, 1)}
    assert [engine.stats(adapter).waiting for adapter in MODELS] == [1] * 4
    with engine:
        assert [replies[adapter].bits() for adapter in MODELS] == alone
    assert sum(engine.stats(adapter).preemptions for adapter in MODELS) == engine.stats().preemptions
    assert bool(engine.stats().preemptions) == bool(blocks)
    assert max(len({span.sequence.model_index for span in spans}) for spans in steps) >= (2 if blocks else 4)


def test_drafted_with_the_same_bits(shared, alone):
    engine = engine_for(**shared)
    replies = [ask(engine, adapter, prediction=[token for token, _ in alone[adapter]]) for adapter in (3, 1)]
    with engine:
        assert [reply.bits() for reply in replies] == [alone[3], alone[1]]
    assert any(output.accepted for output in replies[0].outputs())


def test_each_finds_only_its_own_prefix(shared, alone):
    with engine_for(**shared) as engine:
        for cached_tokens in (0, 64):
            for adapter in MODELS:
                reply = ask(engine, adapter)
                assert (reply.bits(), reply.cached_tokens()) == (alone[adapter], cached_tokens)


def test_on_the_disk_too_in_whatever_order_they_are_named(shared, alone, tmp_path):
    for order, cached_tokens in (([1, 2, 3], 0), ([3, 1, 2], 64)):
        adapters = tuple(shared["adapter"][number - 1] for number in order)
        with engine_for(shared["model"], adapter=adapters, cache_dir=str(tmp_path)) as engine:
            for adapter, number in enumerate([0, *order]):
                reply = ask(engine, adapter)
                assert (reply.bits(), reply.cached_tokens()) == (alone[number], cached_tokens)


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_adapter_that_is_trained_on_misses_the_disk(tiny, tmp_path, is_merged):
    folder = str(tmp_path / "adapter")
    options = {"model": folder} if is_merged else {"model": tiny, "adapter": (folder,)}
    for seed, cached_tokens in ((1, 0), (2, 0), (1, 64)):
        save_adapter(folder, tiny, seed)
        with engine_for(**options, cache_dir=str(tmp_path / "cache")) as engine:
            assert ask(engine, len(engine.models) - 1).cached_tokens() == cached_tokens


def test_the_torch_path_batches_them_to_the_tokens_of_each_merged_model(shared):
    expected = []
    for model in (shared["model"], *shared["adapter"]):
        with engine_for(model, precision="float32") as engine:
            expected.append(ask(engine, 0, temperature=0).tokens())
    engine = engine_for(**shared, precision="float32")
    # The first steps sample no row.
    long_prompt = Reply(engine, random_tokens(900), model_index=3, max_tokens=1)
    replies = [ask(engine, adapter, temperature=0) for adapter in MODELS]
    with engine:
        assert [reply.tokens() for reply in replies] == expected
        assert len(long_prompt.tokens()) == 1

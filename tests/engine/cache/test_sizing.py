import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import LoadError
from engine.cache.sizing import CacheSizer
from engine.cache.stores import CacheCosts
from tests.support.families import model_of
from tests.support.models import Reply, engine_for, random_model, random_tokens, save_model

KIB, MIB = 1 << 10, 1 << 20
QWEN_0_8B = CacheCosts({"full": 196 * KIB, "state": 19 * MIB})
COSTS = [
    CacheCosts({"full": 364 * KIB}),
    CacheCosts({"full": 0, "window": 2 * MIB}, window=4096),
    CacheCosts({"full": 68 * KIB, "window": 356 * KIB}, window=512),
    CacheCosts({"full": 196 * KIB, "window": 164 * KIB, "state": 600 * KIB}, window=256),
    CacheCosts({"full": 0, "state": 80 * KIB}),
    QWEN_0_8B,
]


@given(st.sampled_from(COSTS), st.integers(40, 20_000), st.integers(1, 64), st.integers(2, 300_000))
def test_the_cache_stays_within_its_budget_and_holds_its_context(costs, mebibytes, max_batch, window):
    sizer = CacheSizer(costs, max_batch, max_chunk=272)
    context = sizer.longest_context(mebibytes * MIB, window)
    sizes = sizer.fill(mebibytes * MIB, context)
    assert 0 < context <= window
    assert sum(costs.block_bytes[kind] * blocks for kind, blocks in sizes.items()) <= mebibytes * MIB
    assert all(sizes[kind] >= least for kind, least in sizer.for_one(context).items())


def test_a_huge_window_leaves_room_for_states():
    sizer = CacheSizer(QWEN_0_8B, max_batch=32, max_chunk=272)
    context = sizer.longest_context(512 * MIB, 262_144)
    assert context > 10_000
    assert sizer.fill(512 * MIB, context)["state"] >= 10


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_sliding_layers_cost_nothing_beyond_their_window(tmp_path, precision):
    def reply(window, **options):
        model = random_model("mistral", sliding_window=window, max_position_embeddings=8192)
        with engine_for(save_model(tmp_path, model), context=6000, precision=precision, **options) as engine:
            return Reply(engine, random_tokens(5900), temperature=0, max_tokens=20).tokens()

    assert reply(37, cache_mb=1) == reply(37)
    with pytest.raises(LoadError, match="cannot hold 6000 tokens"):
        reply(None, cache_mb=1)


def test_a_cache_with_few_states_says_so_and_queues_the_other_replies(tmp_path):
    with engine_for(save_model(tmp_path, model_of("qwen3.5")), cache_mb=1) as engine:
        replies = [
            Reply(engine, random_tokens(40, seed), max_tokens=5, ignore_eos=True) for seed in range(32)
        ]
        assert [len(reply.tokens()) for reply in replies] == [5] * 32
    assert "the state of only" in engine.model.notices[-1]

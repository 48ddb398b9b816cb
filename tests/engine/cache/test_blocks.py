from hypothesis import given
from hypothesis import strategies as st

from engine.cache.blocks import BlockPool
from engine.sequence import Sequence


@given(st.lists(st.tuples(st.booleans(), st.text("ab", min_size=1, max_size=4)), min_size=10))
def test_a_held_block_keeps_its_content_and_none_is_lost(history):
    cache, content, holders = BlockPool(7), {}, []
    for releases, word in history:
        if releases and holders:
            cache.release(holders.pop(len(word) % len(holders))[1])
            continue
        digests = [word[: end + 1].encode() for end in range(len(word))]
        shared = cache.find(digests)
        if blocks := cache.take(len(word) - len(shared), shared):
            for block, digest in list(zip(blocks, digests, strict=True))[len(shared) :]:
                content[block] = digest
                cache.publish(block, digest)
            holders.append((digests, blocks))
        assert all([content[block] for block in blocks] == digests for digests, blocks in holders)
        assert cache.held == len({block for _, blocks in holders for block in blocks})
    for _, blocks in holders:
        cache.release(blocks)
    assert sorted(cache.take(7)) == list(range(7))


def test_the_least_recently_used_block_goes_first():
    cache = BlockPool(2)
    for digest in (b"old", b"new"):
        blocks = cache.take(1)
        cache.publish(blocks[0], digest)
        cache.release(blocks)
    cache.release(cache.take(0, cache.find([b"old"])))
    cache.take(1)
    assert (cache.find([b"old"]), cache.find([b"new"])) == ([0], [])


def test_a_digest_depends_on_all_that_came_before():
    assert Sequence([1] + [0] * 31).digest(1) != Sequence([0] * 32).digest(1)

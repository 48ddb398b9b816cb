"""Shares the cache's memory between its kinds of block."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from engine.cache.block_files import BlockFolder
from engine.cache.parts import WindowBlocks
from engine.cache.stores import CacheCosts, Kind
from engine.sequence import blocks_for

Sizes = dict[Kind, int]  # in blocks
# By default the cache holds a full batch of conversations this long, or one full window.
USUAL_CONVERSATION = 4096
# A sequence that starts from a snapshot holds that and its own working slot.
MIN_STATES = 2
MIN_SNAPSHOTS_PER_SEQUENCE = 3


class CacheSizer:
    def __init__(self, costs: CacheCosts, max_batch: int, max_chunk: int) -> None:
        self._block_bytes = costs.block_bytes
        self._max_batch = max_batch
        self._most_in_window = WindowBlocks.most_held(costs.window, max_chunk)

    def bytes_of(self, sizes: Mapping[Kind, int]) -> int:
        return sum(self._block_bytes[kind] * blocks for kind, blocks in sizes.items())

    def for_one(self, context: int) -> Sizes:
        """The least with which a sequence of this length runs."""
        blocks = blocks_for(context)
        sizes: Sizes = {"full": blocks, "window": min(blocks, self._most_in_window), "state": MIN_STATES}
        return {kind: sizes[kind] for kind in self._block_bytes}

    def wanted(self, context: int) -> Sizes:
        """What the cache takes by default, if memory allows."""
        usual = blocks_for(USUAL_CONVERSATION)
        # As many window blocks again stay cached, for prompts that part from an earlier one before its end.
        batch: Sizes = {"full": usual, "window": min(usual, 2 * self._most_in_window), "state": 1}
        sizes = {
            kind: max(least, self._max_batch * batch[kind]) for kind, least in self.for_one(context).items()
        }
        if "state" in sizes:
            # Snapshots get as much memory as the KV that they make reusable, up to one for each block.
            blocks = self._max_batch * usual
            affordable = blocks * self._block_bytes["full"] // max(self._block_bytes["state"], 1)
            sizes["state"] += max(min(affordable, blocks), MIN_SNAPSHOTS_PER_SEQUENCE * self._max_batch)
        return sizes

    def longest_context(self, budget: int, window: int) -> int:
        """The longest that leaves recurrent state its share, so that a tight cache still batches. Or 0."""
        wanted = self.wanted(min(window, USUAL_CONVERSATION))
        states = max(wanted.get("state", 0) * budget // max(self.bytes_of(wanted), 1) - MIN_STATES, 0)
        budget -= min(states, wanted.get("state", 0)) * self._block_bytes.get("state", 0)
        return bisect_right(
            range(1, window + 1), budget, key=lambda context: self.bytes_of(self.for_one(context))
        )

    def fill(self, budget: int, context: int) -> Sizes:
        """One sequence's blocks, and the rest of the budget in proportion to what each kind still wants."""
        least, wanted = self.for_one(context), self.wanted(context)
        more = {kind: max(wanted[kind] - least[kind], 1) for kind in least}
        spare = budget - self.bytes_of(least)
        sizes = {kind: least[kind] + more[kind] * spare // self.bytes_of(more) for kind in least}
        if not self._block_bytes["full"]:
            sizes["full"] = max(wanted["full"], self._max_batch * least["full"])  # they cost nothing
        return sizes


class CacheLimits(NamedTuple):
    """An engine hands these on to the one that replaces it.

    Measured again while the old weights are still loaded, the memory would shrink, and the context with it.
    """

    memory_bytes: int
    folder: BlockFolder | None  # the disk tier's

"""The part of the cache that holds recurrent state: a working slot for each sequence, and snapshots.

A state cannot be rewound, so a prefix is a cache hit only if a snapshot was taken at its end. Nothing is ever
copied: a span says which slot holds the state after each of its tokens, and a snapshot is one that is not
written to again.
"""

from dataclasses import dataclass

from engine.cache.blocks import BlockPool
from engine.cache.parts import CachePart
from engine.sequence import BLOCK_TOKENS, EMPTY_STATE, Sequence


@dataclass
class Slots:
    working: int  # it is updated in place, and never shared
    others: dict[int, int]  # the snapshots and draft states that it holds, by the tokens that each has seen
    landmarks: set[int]  # the prefixes whose snapshots are worth keeping
    # The snapshot at the sequence's newest full block, which the next one replaces.
    rolling: bytes | None = None


class RecurrentStates(CachePart):
    kind = "state"

    def __init__(self, pool: BlockPool, kv_pool: BlockPool, end_tokens: frozenset[int]) -> None:
        super().__init__(pool)
        self._kv_pool = kv_pool
        self._end_tokens = end_tokens
        # A snapshot every so many blocks uses up the two pools at the same rate.
        self.interval = -(-kv_pool.size // pool.size)
        self._slots: dict[Sequence, Slots] = {}

    def needed(self, prefix: int) -> range:
        return range(max(prefix - 1, 0), prefix)

    def new_blocks(self, sequence: Sequence, prefix: int) -> int:
        return 1

    def attach(self, sequence: Sequence, prefix: int, blocks: list[int]) -> None:
        snapshot = {prefix * BLOCK_TOKENS: blocks[0]} if prefix else {}
        self._slots[sequence] = Slots(blocks[-1], snapshot, self._landmarks(sequence))

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        return True

    def plan(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The slot of the state before a span's first token, and after each.

        A snapshot for which no slot is free is not taken.
        """
        slots = self._slots[sequence]
        plan = [slots.others.get(start, slots.working) if start else EMPTY_STATE]
        for prefix in range(start // BLOCK_TOKENS + 1, end // BLOCK_TOKENS + 1):
            position = prefix * BLOCK_TOKENS
            is_newest = position >= len(sequence.tokens) - BLOCK_TOKENS
            is_wanted = is_newest or self._is_lasting(slots, prefix)
            is_cached = sequence.has_digest(prefix - 1) and sequence.digest(prefix - 1) in self.pool
            if is_wanted and not is_cached and (taken := self.pool.take(1)):
                slots.others[position] = taken[0]
                plan += taken * (position - start + 1 - len(plan))
        return plan + [slots.working] * (end - start + 1 - len(plan))

    def plan_draft(self, sequence: Sequence, length: int) -> list[int]:
        """A slot for the state after each draft token, since any may be the last to be accepted."""
        taken = self.pool.take(min(length, self.pool.size - self.pool.held)) or []
        self._slots[sequence].others.update(enumerate(taken, sequence.num_computed_tokens + 1))
        return taken

    def publish(self, sequence: Sequence, index: int) -> None:
        slots, digest = self._slots[sequence], sequence.digest(index)
        slot = slots.others.get((index + 1) * BLOCK_TOKENS)
        if slot is None or digest in self.pool:
            return
        self.pool.publish(slot, digest)
        if slots.rolling:
            self.pool.forget(slots.rolling)
        slots.rolling = None if self._is_lasting(slots, index + 1) else digest

    def is_rolling(self, sequence: Sequence, digest: bytes) -> bool:
        return self._slots[sequence].rolling == digest

    def trim(self, sequence: Sequence) -> None:
        others = self._slots[sequence].others
        for position in sorted(others.keys() - {sequence.num_computed_tokens}):
            self.pool.release([others.pop(position)])

    def free(self, sequence: Sequence) -> None:
        slots = self._slots.pop(sequence)
        self.pool.release([*slots.others.values(), slots.working])

    def _is_lasting(self, slots: Slots, prefix: int) -> bool:
        return prefix in slots.landmarks or prefix % self.interval == 0

    def _landmarks(self, sequence: Sequence) -> set[int]:
        """Where a later prompt is likely to part from this one."""
        turn_ends = [position for position, token in enumerate(sequence.tokens) if token in self._end_tokens]
        positions = [
            *turn_ends[:1],  # another conversation with the same system prompt
            *turn_ends[-2:],  # another last message, or a template that rewrites the last turn
            len(sequence.tokens) - BLOCK_TOKENS,  # one that rewrites only how the reply opens
            len(sequence.tokens),  # the same prompt again
        ]
        # An earlier prompt parted from this one where the cached KV ends, so the next may too.
        junction = len(self._kv_pool.find(sequence.reusable_digests()))
        return {junction, *(position // BLOCK_TOKENS for position in positions)}

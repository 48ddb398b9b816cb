"""Gives sequences their KV blocks: from the prefix cache, from the disk, or new."""

from collections.abc import Callable, Iterable

from engine.cache.blocks import BlockPool
from engine.cache.disk_tier import DiskTier
from engine.sequence import BLOCK_TOKENS, Sequence, blocks_for


class CacheManager:
    def __init__(
        self,
        pool: BlockPool,
        disk: DiskTier | None = None,
        on_free: Callable[[Sequence], None] = lambda _: None,
    ) -> None:
        """`on_free` tells the back end to drop any state of its own for a sequence."""
        self.pool = pool
        self._disk = disk
        self._on_free = on_free

    @property
    def usage(self) -> float:
        return self.pool.held / self.pool.size

    @property
    def is_loading(self) -> bool:
        return self._disk is not None and self._disk.is_loading

    def uncached_tokens(self, sequence: Sequence) -> int:
        """How much of a waiting sequence would have to be prefilled now."""
        return len(sequence.tokens) - len(self.pool.find(sequence.reusable_digests())) * BLOCK_TOKENS

    def allocate(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its cached prefix and room for its other tokens. False if it must wait."""
        if self._disk and not self._disk.prefetch(sequence):
            return False
        cached = self.pool.find(sequence.reusable_digests())
        # The whole prompt gets its blocks now, so that half-prefilled prompts never preempt each other.
        blocks = self.pool.take(blocks_for(len(sequence.tokens)) - len(cached), cached)
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.published = len(cached)
        sequence.computed = len(cached) * BLOCK_TOKENS
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Extend a sequence's block table to hold this many tokens. False if the pool is exhausted."""
        if tokens <= len(sequence.blocks) * BLOCK_TOKENS:
            return True
        blocks = self.pool.take(blocks_for(tokens) - len(sequence.blocks))
        if blocks is None:
            return False
        sequence.blocks += blocks
        return True

    def publish(self, sequence: Sequence) -> None:
        """Add the blocks that a sequence has filled, or fills in this step, to the prefix cache."""
        while sequence.published < sequence.computed // BLOCK_TOKENS:
            self.pool.publish(sequence.blocks[sequence.published], sequence.digest(sequence.published))
            sequence.published += 1

    def discard(self, sequence: Sequence) -> None:
        """A sequence's keys and values may be corrupt, so no other sequence may find them in a cache."""
        self.pool.unpublish(sequence.blocks)
        if self._disk:
            self._disk.discard(sequence)
        sequence.published = 0

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.published = sequence.saved = 0
        self._on_free(sequence)

    def finish_loading(self, wait_seconds: float) -> None:
        if self._disk:
            self._disk.finish_loading(wait_seconds)

    def save_new_blocks(self, sequences: Iterable[Sequence]) -> None:
        """Call this after a step, when the blocks that it published have been filled."""
        if self._disk:
            for sequence in sequences:
                self._disk.save_new_blocks(sequence)

    def save_all_blocks(self, sequence: Sequence) -> None:
        if self._disk:
            self._disk.save_all_blocks(sequence)

    def close(self) -> None:
        if self._disk:
            self._disk.close()

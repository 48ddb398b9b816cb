"""The parts of the cache that hold KV: one for the layers that see every token, one for sliding layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from engine.cache.blocks import BlockPool
from engine.cache.stores import Kind
from engine.sequence import BLOCK_TOKENS, Sequence, blocks_for


class CachePart(ABC):
    """One kind of block, and what a sequence holds of it. A `prefix` is counted in blocks of tokens."""

    kind: Kind

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    @abstractmethod
    def needed(self, prefix: int) -> range:
        """Which of a prefix's blocks must be cached for a sequence to go on from its end."""

    @abstractmethod
    def new_blocks(self, sequence: Sequence, prefix: int) -> int:
        """How many more a sequence needs to be admitted."""

    @abstractmethod
    def attach(self, sequence: Sequence, prefix: int, blocks: list[int]) -> None:
        """Give a sequence the cached blocks that it needs, followed by its new ones."""

    @abstractmethod
    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for the next step of a sequence this long. False if the pool is exhausted."""

    @abstractmethod
    def publish(self, sequence: Sequence, index: int) -> None:
        """A block of the sequence's tokens is computed, or will be by the end of this step."""

    def trim(self, sequence: Sequence) -> None:  # noqa: B027
        """Between steps, release what no later token will read."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None: ...

    def _extend(self, table: list[int], tokens: int) -> bool:
        if tokens <= len(table) * BLOCK_TOKENS:
            return True
        blocks = self.pool.take(blocks_for(tokens) - len(table))
        table += blocks or []
        return blocks is not None


def longest_prefix(
    parts: Iterable[CachePart], digests: list[bytes], has: Callable[[CachePart, bytes], bool]
) -> int:
    """The longest prefix for which every part has what is needed."""
    prefix = len(digests)
    while True:
        missing = (index for part in parts for index in part.needed(prefix) if not has(part, digests[index]))
        # Every prefix that ends between a missing block and this one needs that block too.
        shorter = next(missing, None)
        if shorter is None:
            return prefix
        prefix = shorter


class FullBlocks(CachePart):
    kind = "full"

    def needed(self, prefix: int) -> range:
        return range(prefix)

    def new_blocks(self, sequence: Sequence, prefix: int) -> int:
        # The whole prompt gets its blocks now, so that half-prefilled prompts never preempt each other.
        return blocks_for(len(sequence.tokens)) - prefix

    def attach(self, sequence: Sequence, prefix: int, blocks: list[int]) -> None:
        sequence.block_table = blocks

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        return self._extend(sequence.block_table, tokens)

    def publish(self, sequence: Sequence, index: int) -> None:
        self.pool.publish(sequence.block_table[index], sequence.digest(index))

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table = []


class WindowBlocks(CachePart):
    """A sequence holds only its window and its next chunk, however long it is.

    Its table still has an entry for every block. Those before the window are never seen, and name any block.
    """

    kind = "window"

    def __init__(self, pool: BlockPool, window: int, max_chunk: int) -> None:
        super().__init__(pool)
        self._window = window
        self._max_chunk = max_chunk
        self._first_held: dict[Sequence, int] = {}

    @staticmethod
    def most_held(window: int, max_chunk: int) -> int:
        # Neither end need fall on the edge of a block.
        return blocks_for(window + max_chunk) + 1

    def needed(self, prefix: int) -> range:
        return range(self._first_seen(prefix * BLOCK_TOKENS), prefix)

    def new_blocks(self, sequence: Sequence, prefix: int) -> int:
        return min(blocks_for(len(sequence.tokens)) - prefix, blocks_for(self._max_chunk))

    def attach(self, sequence: Sequence, prefix: int, blocks: list[int]) -> None:
        first = self._first_held[sequence] = self.needed(prefix).start
        sequence.window_block_table = [0] * first + blocks

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        return self._extend(
            sequence.window_block_table, min(tokens, sequence.num_computed_tokens + self._max_chunk)
        )

    def publish(self, sequence: Sequence, index: int) -> None:
        self.pool.publish(sequence.window_block_table[index], sequence.digest(index))

    def trim(self, sequence: Sequence) -> None:
        first = self._first_seen(sequence.num_computed_tokens)
        self.pool.release(sequence.window_block_table[self._first_held[sequence] : first])
        self._first_held[sequence] = first

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_block_table[self._first_held.pop(sequence) :])
        sequence.window_block_table = []

    def _first_seen(self, position: int) -> int:
        """The first block that the token at this position sees."""
        return max(position - self._window + 1, 0) // BLOCK_TOKENS

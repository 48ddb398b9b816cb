"""Hands out KV blocks, and remembers what the full ones hold so that later requests can share them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockCache:
    """Every block is in exactly one state: held by sequences, idle but still indexed, or empty."""

    def __init__(self, size: int, shares: bool = True) -> None:
        self.size = size
        self._shares = shares
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._empty: list[int] = []
        self._touched = 0  # blocks from here up have never been used, and so take no memory
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self.epochs: Counter[int] = Counter()  # how often each has been handed out to be filled

    @property
    def held(self) -> int:
        return len(self._holders)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is cached."""
        found = []
        for digest in digests:
            if digest not in self._block_of:
                break
            found.append(self._block_of[digest])
        return found

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones, or none if there are not enough."""
        if count + sum(block in self._idle for block in shared) > self.size - self.held:
            return None
        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        new = [self._vacate() for _ in range(count)]
        self.epochs.update(new)
        self._holders.update(dict.fromkeys(new, 1))
        return [*shared, *new]

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block for sharing. It must not be written to after this step."""
        if self._shares and digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def forget(self) -> None:
        """Stop sharing every block published so far."""
        self._empty += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._digest_of.clear()

    def _vacate(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._touched < self.size:
            self._touched += 1
            return self._touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        return block

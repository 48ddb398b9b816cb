"""One stream of tokens, and how much of it the KV cache holds."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from engine.backends.runner import BLOCK_TOKENS, History


class Sequence(History):
    """`computed` against `len(tokens)` covers cache hits, chunks of a prompt and decoding alike."""

    def __init__(self, tokens: Iterable[int], salt: str = "") -> None:
        super().__init__(tokens)
        self.computed = 0  # tokens whose keys and values are stored, or will be by the end of this step
        self.blocks: list[int] = []
        self.published = 0  # blocks already offered for sharing
        self.kept = 0  # and offered to the disk
        self._root = sha256(f"salt:{salt}".encode()).digest()
        self._digests: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_sampled(self) -> int:
        """The first position whose logits are needed. It has to be run, even if it is cached."""
        return len(self.tokens) - 1

    def drop(self, start: int, count: int) -> None:
        """Take tokens out of the middle. The sequence must hold no blocks."""
        del self.tokens[start : start + count], self._digests[start // BLOCK_TOKENS :]
        left = (at for at in self.frames if not start <= at < start + count)
        self.frames = {at - count * (at >= start): self.frames[at] for at in left}

    def digest(self, block: int) -> bytes:
        """Names a full block by its tokens, all that come before them, and the salt."""
        while len(self._digests) <= block:
            start = len(self._digests) * BLOCK_TOKENS
            before = self._digests[-1] if self._digests else self._root
            own = array("I", self.tokens[start : start + BLOCK_TOKENS])
            self._digests.append(sha256(before + own.tobytes()).digest())
        return self._digests[block]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)

"""One stream of tokens, and how much of it the KV cache holds."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from engine.step import BLOCK_TOKENS, History


class Sequence(History):
    """`computed` against `len(tokens)` covers cache hits, chunks of a prompt and decoding alike."""

    def __init__(self, tokens: Iterable[int]) -> None:
        super().__init__(tokens)
        self.computed = 0  # tokens whose keys and values are stored, or will be by the end of this step
        self.blocks: list[int] = []
        self.published = 0  # blocks already offered for sharing
        self._digests: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_sampled(self) -> int:
        """The first position whose logits are needed. It has to be run, even if it is cached."""
        return len(self.tokens) - 1

    def digest(self, block: int) -> bytes:
        """Names a full block by its tokens and all that come before them."""
        while len(self._digests) <= block:
            start = len(self._digests) * BLOCK_TOKENS
            before = self._digests[-1] if self._digests else b""
            own = array("I", self.tokens[start : start + BLOCK_TOKENS])
            self._digests.append(sha256(before + own.tobytes()).digest())
        return self._digests[block]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)

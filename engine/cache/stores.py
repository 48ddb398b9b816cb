"""A back end's cache memory, as the rest of the engine sees it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

# A "full" block holds the KV of the layers that see every token, and a "window" block that of the sliding
# ones. A "state" block is a slot that holds the state of all the recurrent layers.
Kind = Literal["full", "window", "state"]


class BlockStore(ABC):
    """The blocks of one kind."""

    block_bytes: int

    @abstractmethod
    def prepare(self, blocks: Sequence[int]) -> None:
        """Make these blocks writable. It is called on the engine's thread, between steps."""

    @abstractmethod
    def read(self, block: int) -> bytes:
        """Copy a block out. It is called on another thread, while steps run."""

    @abstractmethod
    def write(self, block: int, content: bytearray) -> None:
        """Fill a block. It is called on another thread, while steps run."""


class CacheCosts(NamedTuple):
    block_bytes: Mapping[Kind, int]  # for each kind that the model has. "full" is always there, but may be 0
    window: int = 0  # the most positions that a sliding layer sees


CacheStores = Mapping[Kind, BlockStore]

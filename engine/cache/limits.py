"""The room that a cache may take."""

from typing import NamedTuple

from engine.cache.block_files import BlockFolder


class CacheLimits(NamedTuple):
    """An engine hands these on to the one that replaces it.

    Measured again while the old weights are still loaded, the memory would shrink, and the context with it.
    """

    memory_bytes: int
    folder: BlockFolder | None  # the disk tier's

"""What a file of the disk tier holds: the KV of one block of tokens, or one snapshot of recurrent state."""

from collections.abc import Mapping
from hashlib import sha256
from io import BytesIO

from engine.cache.stores import CacheStores, Kind

Blocks = Mapping[Kind, int]  # the blocks in memory that one file stands for


def key_of(kind: Kind, digest: bytes) -> bytes:
    """The file that has a block. Both kinds of KV block share one."""
    return sha256(b"state:" + digest).digest() if kind == "state" else digest


class Records:
    """Moves a file's content to and from the back end's memory. Any thread may call."""

    def __init__(self, stores: CacheStores) -> None:
        self._stores = stores

    def size(self, kind: Kind) -> int:
        return self._stores.by_kind[kind].block_bytes if kind == "state" else self._stores.file_bytes

    def read(self, blocks: Blocks) -> bytes:
        """A KV file needs a block of each kind that the model has."""
        contents = {kind: self._stores.by_kind[kind].read(block) for kind, block in blocks.items()}
        if "state" in contents:
            return contents["state"]
        readers = {kind: BytesIO(content) for kind, content in contents.items()}
        layers = b"".join(readers[kind].read(size) for kind, size in self._stores.layers)
        return layers.ljust(self._stores.file_bytes, b"\0")

    def write(self, blocks: Blocks, content: memoryview) -> None:
        if "state" in blocks:
            self._stores.by_kind["state"].write(blocks["state"], bytearray(content))
            return
        contents = {kind: bytearray() for kind in blocks}
        for kind, size in self._stores.layers:
            if kind in contents:
                contents[kind] += content[:size]
            content = content[size:]
        for kind, block in blocks.items():
            self._stores.by_kind[kind].write(block, contents[kind])

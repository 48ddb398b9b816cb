"""The native back end's cache memory, which the program owns."""

from collections.abc import Mapping, Sequence

import numpy
from numpy.typing import NDArray

from engine.backends.cpu import _native
from engine.backends.kv_layout import KVLayout
from engine.cache.stores import BlockStore, CacheCosts, CacheStores, Kind
from engine.models.architecture import KVLayer

# The program's number for each kind of block table.
TABLES: dict[Kind, int] = {"full": 0, "window": 1}


class NativeBlocks(BlockStore):
    def __init__(self, blocks: NDArray[numpy.uint8]) -> None:
        self._blocks = blocks  # [blocks, bytes of a block], a view of the program's memory
        self.block_bytes = blocks.shape[1]

    def prepare(self, blocks: Sequence[int]) -> None:
        """Every block is mapped from the start."""

    def read(self, block: int) -> bytes:
        content: bytes = self._blocks[block].tobytes()
        return content

    def write(self, block: int, content: bytearray) -> None:
        self._blocks[block] = numpy.frombuffer(content, numpy.uint8)


def shape_of(layer: KVLayer) -> _native.LayerShape:
    return _native.LayerShape(layer.heads, layer.head_width)


def cache_costs(program: _native.Program, layout: KVLayout) -> CacheCosts:
    block_bytes = {
        kind: _native.block_bytes(list(map(shape_of, own))) for kind, own in layout.by_kind.items()
    }
    if program.state_bytes:
        block_bytes["state"] = program.state_bytes
    return CacheCosts(block_bytes, layout.window)


def reserve(
    program: _native.Program, layout: KVLayout, sizes: Mapping[Kind, int], kv_format: _native.KVFormat
) -> CacheStores:
    stores = {}
    for kind, layers in layout.by_kind.items():
        program.reserve_cache(TABLES[kind], list(map(shape_of, layers)), sizes[kind], kv_format)
        stores[kind] = NativeBlocks(program.blocks(TABLES[kind]))
    if "state" in sizes:
        program.reserve_states(sizes["state"])
        stores["state"] = NativeBlocks(program.states())
    return stores

"""The torch back end's paged KV memory."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.cache.blocks import BlockStore
from engine.models.architecture import KVShape
from engine.sequence import BLOCK_TOKENS


class PagedCache(BlockStore):
    """Each layer is a tensor of [slots, key or value, heads, head width]. A block is a run of slots."""

    def __init__(self, shape: KVShape, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.max_blocks = 0
        self._slot_shape = (2, shape.heads, shape.head_width)
        self.layers = [
            torch.empty(0, *self._slot_shape, device=device, dtype=dtype) for _ in range(shape.layers)
        ]
        self.block_bytes = shape.layers * BLOCK_TOKENS * 2 * shape.heads * shape.head_width * dtype.itemsize
        self._resizing = threading.Lock()  # the disk tier reads and writes blocks from its own threads

    @torch.inference_mode()
    def prepare(self, blocks: Sequence[int]) -> None:
        """Take memory as blocks come into use. It doubles, one layer at a time to keep the peak low."""
        next_power_of_two = 1 << max(blocks).bit_length()
        slots = min(next_power_of_two, self.max_blocks) * BLOCK_TOKENS
        with self._resizing:
            for index, layer in enumerate(self.layers):
                if len(layer) < slots:
                    self.layers[index] = layer.new_empty(slots, *self._slot_shape)
                    self.layers[index][: len(layer)] = layer

    @torch.inference_mode()
    def read(self, block: int) -> bytes:
        with self._resizing:
            content = torch.stack([slots_of(layer, block) for layer in self.layers])
        return content.cpu().view(torch.uint8).numpy().tobytes()

    @torch.inference_mode()
    def write(self, block: int, content: memoryview) -> None:
        values = torch.frombuffer(content, dtype=self.dtype).to(self.device)
        by_layer = values.view(-1, BLOCK_TOKENS, *self._slot_shape)
        with self._resizing:
            for layer, layer_values in zip(self.layers, by_layer, strict=True):
                slots_of(layer, block).copy_(layer_values)

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        entries = torch.cat([keys, values], dim=1).view(-1, *self._slot_shape)
        self.layers[layer].index_copy_(0, slots, entries)


def slots_of(layer: Tensor, block: int) -> Tensor:
    return layer.narrow(0, block * BLOCK_TOKENS, BLOCK_TOKENS)

"""A step's indices, as the Triton kernels read them."""

from array import array
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from engine.backends.cuda.kernels.attention import Tiles
from engine.backends.cuda.kernels.paging import BlockTables
from engine.backends.torch.step import StepLayout, block_table
from engine.batch import Batch
from engine.sequence import FIRST_PLACEHOLDER, blocks_for


class JoinedTables(NamedTuple):
    """`BlockTables`, on the host."""

    blocks: "array[int]"
    starts: list[int]


def join_tables(batch: Batch, is_sliding: bool) -> JoinedTables:
    blocks, starts = array("q"), []
    for span in batch:
        starts += [len(blocks)] * len(span.tokens)
        blocks.fromlist(block_table(span, is_sliding)[: blocks_for(span.end)])
    return JoinedTables(blocks, starts)


def fill_placeholders(tokens: Tensor, fed_back: Tensor) -> Tensor:
    """Replaces each placeholder with the token of the last step that it stands for."""
    indices = (FIRST_PLACEHOLDER - tokens).clamp_(min=0)
    return torch.where(tokens <= FIRST_PLACEHOLDER, fed_back.index_select(0, indices), tokens)


class PagedStep(StepLayout):
    """A step of any shape. Each of its tables is planned by the first layer that needs it."""

    def __init__(self, batch: Batch, fed_back: Tensor, dtype: torch.dtype) -> None:
        super().__init__(batch, fed_back.device, dtype)
        self.tokens = fill_placeholders(self.tokens, fed_back)
        # As a view, it would start at an odd address for some sizes, and Triton compiles for each alignment.
        self.positions = self.positions.clone()
        self._fed_back = fed_back
        self._tables: dict[bool, BlockTables] = {}
        self._tiles: dict[int, Tiles] = {}

    def of_batch(self, batch: Batch) -> "PagedStep":
        return PagedStep(batch, self._fed_back, self.dtype)

    def block_tables(self, is_sliding: bool) -> BlockTables:
        if is_sliding not in self._tables:
            blocks, starts = join_tables(self.batch, is_sliding)
            self._tables[is_sliding] = BlockTables(
                self.to_device(torch.from_numpy(numpy.asarray(blocks))), self.indices(starts)
            )
        return self._tables[is_sliding]

    def tiles(self, prefill_rows: int) -> Tiles:
        if prefill_rows not in self._tiles:
            decode, prefill = [], []
            for first_row, span in self.spans:
                end_row = first_row + len(span.tokens)
                if len(span.tokens) == 1:
                    decode.append((first_row, 1))
                else:
                    # Later rows see more keys. They go first, so that short tiles fill the gaps at the end.
                    firsts = reversed(range(first_row, end_row, prefill_rows))
                    prefill += [(first, min(prefill_rows, end_row - first)) for first in firsts]
            self._tiles[prefill_rows] = Tiles(self.indices(decode), self.indices(prefill))
        return self._tiles[prefill_rows]

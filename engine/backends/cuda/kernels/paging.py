"""Where a row's sequence has its keys and values."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine import sequence

BLOCK_TOKENS = tl.constexpr(sequence.BLOCK_TOKENS)


class BlockTables(NamedTuple):
    """The block tables of a step's sequences, end to end, so that a long one pads no other."""

    blocks: Tensor
    starts: Tensor  # [rows], where the table of each row's sequence begins


@triton.jit
def slots_of(table: tl.tensor, positions: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    blocks = tl.load(table + positions // BLOCK_TOKENS, is_real, 0)
    return blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS

"""The products of a mixture of experts, in one launch whose size does not depend on the routing.

A pick is one row's choice of one expert. Sorted by expert, the picks are cut into tiles, and each program
finds its own tile on the device. So the host never reads the routing, and the step can be a CUDA graph.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.backends.cuda.kernels.rows import with_contiguous_columns

# While experts get few picks each, reading their weights is the cost, and a larger tile is mostly padding.
FEW_PICKS = 16
MANY_PICKS = 64
OUTPUTS_AT_ONCE = 64
INPUT_BYTES_AT_ONCE = 256


class Routing(NamedTuple):
    order: Tensor  # [picks], sorted by expert
    bounds: Tensor  # [experts + 1], where each expert's picks begin in `order`

    @staticmethod
    def of(chosen: Tensor, experts: int) -> "Routing":
        """`chosen` is [rows, active], and pick i is its i-th element."""
        by_expert, order = chosen.flatten().sort()
        return Routing(order, torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device)))


@triton.jit
def experts_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    STRIDE: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PICKS_AT_ONCE: tl.constexpr,
    INPUTS_AT_ONCE: tl.constexpr,
    OUTPUTS_AT_ONCE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    picks_of_each = tl.load(bounds + experts + 1, experts < EXPERTS, 0)
    picks_of_each -= tl.load(bounds + experts, experts < EXPERTS, 0)
    tiles_of_each = tl.cdiv(picks_of_each.to(tl.int32), PICKS_AT_ONCE)
    is_earlier = tl.cumsum(tiles_of_each, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return  # the grid allows for the most tiles that any routing could need

    own_tile = tile - tl.sum(tl.where(is_earlier, tiles_of_each, 0), 0)
    places = tl.load(bounds + expert) + own_tile * PICKS_AT_ONCE + tl.arange(0, PICKS_AT_ONCE)
    is_pick = places < tl.load(bounds + expert + 1)
    picks = tl.load(order + places, is_pick, 0)
    outputs = tl.program_id(1) * OUTPUTS_AT_ONCE + tl.arange(0, OUTPUTS_AT_ONCE)
    is_output = outputs < OUTPUTS
    own_rows = x + (picks // PICKS_PER_ROW * STRIDE)[:, None]
    own_weights = weights + ((expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS)[None, :]

    sums = tl.zeros([PICKS_AT_ONCE, OUTPUTS_AT_ONCE], tl.float32)
    for first_input in range(0, INPUTS, INPUTS_AT_ONCE):
        inputs = first_input + tl.arange(0, INPUTS_AT_ONCE)
        is_input = inputs < INPUTS
        left = tl.load(own_rows + inputs[None, :], is_pick[:, None] & is_input[None, :], 0.0)
        right = tl.load(own_weights + inputs[:, None], is_input[:, None] & is_output[None, :], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + picks[:, None] * OUTPUTS + outputs[None, :], sums, is_pick[:, None] & is_output[None, :])


def expert_products(x: Tensor, weights: Tensor, routing: Routing, picks_per_row: int) -> Tensor:
    """`weights` is [experts, outputs, inputs]. Returns [picks, outputs]."""
    x = with_contiguous_columns(x)
    experts, outputs, inputs = weights.shape
    picks = routing.order.shape[0]
    picks_at_once = FEW_PICKS if picks <= FEW_PICKS * experts else MANY_PICKS
    most_tiles = min(picks // picks_at_once + experts, picks)
    out = x.new_empty(picks, outputs)
    experts_kernel[most_tiles, triton.cdiv(outputs, OUTPUTS_AT_ONCE)](
        x,
        weights,
        out,
        routing.order,
        routing.bounds,
        STRIDE=x.stride(0),
        PICKS_PER_ROW=picks_per_row,
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        PICKS_AT_ONCE=picks_at_once,
        INPUTS_AT_ONCE=INPUT_BYTES_AT_ONCE // x.itemsize,
        OUTPUTS_AT_ONCE=OUTPUTS_AT_ONCE,
        num_stages=3,
    )
    return out

"""Samples a batch in one launch, with a program for each row, and without sorting the vocabulary.

A weight is a token's probability relative to the likeliest token's, so it lies in [0, 1].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.backends.cuda.kernels.rows import MAX_WARPS, with_contiguous_columns
from engine.backends.runner import SampleParams
from engine.backends.transfer import upload

# A row has only one processor, so it keeps many loads in flight.
MOST_TOKENS_AT_ONCE = 8192
# The bits of a float in [0, 1] are below this. A pass over the weights settles two of the thirty.
BITS_LIMIT = tl.constexpr(1 << 30)
PASSES = tl.constexpr(15)
PARAMS = tl.constexpr(len(SampleParams._fields))


@triton.jit
def find_likeliest(logits: tl.tensor, size: int, AT_ONCE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the first token that has it. A row of NaN gives token 0."""
    peaks = tl.full([AT_ONCE], float("-inf"), tl.float32)
    best = tl.zeros([AT_ONCE], tl.int32)
    for first in range(0, size, AT_ONCE):
        tokens = first + tl.arange(0, AT_ONCE)
        values = tl.load(logits + tokens, tokens < size, float("-inf"))
        best = tl.where(values > peaks, tokens, best)
        peaks = tl.where(values > peaks, values, peaks)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, best, size), 0)


@triton.jit
def load_kept(weights: tl.tensor, tokens: tl.tensor, size: int, floor: tl.tensor) -> tl.tensor:
    values = tl.load(weights + tokens, tokens < size, 0.0)
    return tl.where(values >= floor, values, 0.0)


@triton.jit
def sum_kept(weights: tl.tensor, size: int, floor: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([AT_ONCE], tl.float32)
    for first in range(0, size, AT_ONCE):
        sums += load_kept(weights, first + tl.arange(0, AT_ONCE), size, floor)
    return tl.sum(sums, 0)


@triton.jit
def find_floor(
    weights: tl.tensor, size: int, wanted: tl.tensor, BY_COUNT: tl.constexpr, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """The largest weight such that the tokens at or above it number `wanted`, or else weigh that much.

    Positive floats sort like their bits, so this is a search over the bits, with three pivots a pass.
    """
    floor = tl.full([], 0, tl.int32)
    step = tl.full([], BITS_LIMIT, tl.int32)
    for _ in range(PASSES):
        step >>= 2
        low = tl.zeros([AT_ONCE], tl.float32)
        middle = tl.zeros([AT_ONCE], tl.float32)
        high = tl.zeros([AT_ONCE], tl.float32)
        for first in range(0, size, AT_ONCE):
            tokens = first + tl.arange(0, AT_ONCE)
            values = tl.load(weights + tokens, tokens < size, 0.0)
            bits = values.to(tl.int32, bitcast=True)
            amounts = 1.0 if BY_COUNT else values
            low += tl.where(bits >= floor + step, amounts, 0.0)
            middle += tl.where(bits >= floor + 2 * step, amounts, 0.0)
            high += tl.where(bits >= floor + 3 * step, amounts, 0.0)
        floor += tl.where(tl.sum(low, 0) >= wanted, step, 0)
        floor += tl.where(tl.sum(middle, 0) >= wanted, step, 0)
        floor += tl.where(tl.sum(high, 0) >= wanted, step, 0)
    return floor.to(tl.float32, bitcast=True)


@triton.jit
def pick_kept(
    weights: tl.tensor, size: int, floor: tl.tensor, threshold: tl.tensor, AT_ONCE: tl.constexpr
) -> tl.tensor:
    """The first kept token at which the running sum of weights passes `threshold`, or else `size`."""
    start = tl.full([], 0, tl.int32)
    before = tl.full([], 0.0, tl.float32)
    running = tl.full([], 0.0, tl.float32)
    for first in range(0, size, AT_ONCE):
        start = tl.where(running <= threshold, first, start)
        before = tl.where(running <= threshold, running, before)
        running += tl.sum(load_kept(weights, first + tl.arange(0, AT_ONCE), size, floor), 0)
    tokens = start + tl.arange(0, AT_ONCE)
    kept = load_kept(weights, tokens, size, floor)
    is_past = (before + tl.cumsum(kept, 0) > threshold) & (kept > 0)
    return tl.min(tl.where(is_past, tokens, size), 0)


@triton.jit
def sample_kernel(
    all_logits: tl.tensor,
    rows: tl.tensor,
    all_params: tl.tensor,
    all_weights: tl.tensor,
    out: tl.tensor,
    size: int,
    STRIDE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    logits = all_logits + tl.load(rows + index) * STRIDE
    weights = all_weights + index * size
    params = all_params + index * PARAMS
    temperature, top_k, top_p = tl.load(params), tl.load(params + 1), tl.load(params + 2)
    min_p, uniform = tl.load(params + 3), tl.load(params + 4)

    peak, token = find_likeliest(logits, size, AT_ONCE)
    if temperature > 0:
        for first in range(0, size, AT_ONCE):
            tokens = first + tl.arange(0, AT_ONCE)
            values = tl.exp((tl.load(logits + tokens, tokens < size, 0.0) - peak) / temperature)
            tl.store(weights + tokens, tl.where(values >= 0, values, 0.0), tokens < size)  # NaN becomes 0
        tl.debug_barrier()  # a weight may be read by another thread than the one that wrote it

        floor = tl.full([], 0.0, tl.float32)
        if top_k > 0:
            floor = find_floor(weights, size, top_k, True, AT_ONCE)
        if top_p < 1:
            wanted = tl.maximum(top_p * sum_kept(weights, size, floor, AT_ONCE), 1e-30)
            floor = tl.maximum(floor, find_floor(weights, size, wanted, False, AT_ONCE))
        floor = tl.maximum(floor, min_p)
        picked = pick_kept(weights, size, floor, uniform * sum_kept(weights, size, floor, AT_ONCE), AT_ONCE)
        # Rounding may leave no token past the threshold, and then the likeliest is taken.
        token = tl.where(picked < size, picked, token)
    tl.store(out + index, token)


def sample(logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
    logits = with_contiguous_columns(logits)
    size = logits.shape[1]
    tokens = torch.empty(len(rows), dtype=torch.long, device=logits.device)
    sample_kernel[(len(rows),)](
        logits,
        upload(rows, logits.device),
        upload(params, logits.device, torch.float32),
        logits.new_empty(len(rows), size),
        tokens,
        size,
        STRIDE=logits.stride(0),
        AT_ONCE=min(triton.next_power_of_2(size), MOST_TOKENS_AT_ONCE),
        num_warps=MAX_WARPS,
    )
    return tokens

"""The small operations that treat each row alone: norms, and activations with their gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.models.architecture import Activation

# Each thread then moves about 16 bytes at a time.
ELEMENTS_PER_PROGRAM = 1024
ELEMENTS_PER_WARP = 256
MAX_WARPS = 16


def with_contiguous_columns(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


@triton.jit
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: float,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    CENTER: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    SLICES_AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slices = tl.program_id(1) * SLICES_AT_ONCE + tl.arange(0, SLICES_AT_ONCE)[:, None]
    dims = tl.arange(0, PADDED_WIDTH)[None, :]
    columns = slices * WIDTH + dims
    is_real = (slices < SLICES) & (dims < WIDTH)

    values = tl.load(x + row * STRIDE + columns, is_real, 0.0).to(tl.float32)
    if CENTER:
        mean = tl.sum(values, 1)[:, None] / WIDTH
        values = tl.where(is_real, values - mean, 0.0)
    mean_square = tl.sum(values * values, 1)[:, None] / WIDTH
    values *= tl.rsqrt(mean_square + epsilon) * tl.load(weight + dims, dims < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + dims, dims < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * (SLICES * WIDTH) + columns, values, is_real)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, center: bool) -> Tensor:
    """RMS norm, or layer norm if `center`, over each slice of a row that is as wide as the weight."""
    x = with_contiguous_columns(x)
    width = weight.shape[0]
    slices = x.shape[1] // width
    padded_width = triton.next_power_of_2(width)
    slices_at_once = min(max(ELEMENTS_PER_PROGRAM // padded_width, 1), triton.next_power_of_2(slices))
    out = x.new_empty(x.shape)
    norm_kernel[x.shape[0], triton.cdiv(slices, slices_at_once)](
        x,
        weight,
        bias,
        out,
        epsilon,
        STRIDE=x.stride(0),
        WIDTH=width,
        SLICES=slices,
        CENTER=center,
        PADDED_WIDTH=padded_width,
        SLICES_AT_ONCE=slices_at_once,
        num_warps=min(max(padded_width * slices_at_once // ELEMENTS_PER_WARP, 1), MAX_WARPS),
    )
    return out


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the first constant is 2 × sqrt(2 / π).
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "sigmoid":
        y = tl.sigmoid(x)
    elif ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)  # unlike `tl.maximum`, this lets a NaN through
    else:
        tl.static_assert(ACTIVATION == "relu_squared")
        y = tl.where(x < 0, 0.0, x * x)
    return y


@triton.jit
def activation_kernel(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS_AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS_AT_ONCE + tl.arange(0, COLUMNS_AT_ONCE)
    is_real = columns < WIDTH
    inputs = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    values = activated(tl.load(inputs, is_real, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        values *= tl.load(inputs + WIDTH, is_real, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, is_real)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """If `gated`, the first half of each row is activated and multiplies the second."""
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = torch.empty(x.shape[0], width, dtype=x.dtype, device=x.device)
    activation_kernel[x.shape[0], triton.cdiv(width, ELEMENTS_PER_PROGRAM)](
        x.contiguous(),
        out,
        WIDTH=width,
        ACTIVATION=activation,
        GATED=gated,
        COLUMNS_AT_ONCE=ELEMENTS_PER_PROGRAM,
    )
    return out

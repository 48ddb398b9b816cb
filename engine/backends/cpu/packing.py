"""Prepares weights for the int8 kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.backends.cpu import _native
from engine.models.operations import Delta

# Weights are widened to float32 this many outputs at a time, never a whole table at once.
PACKED_AT_ONCE = 1024
# A column's spread is raised until no weight is further than this many spreads from the column's mean.
# A larger outlier would coarsen the int8 scale of its whole group.
MOST_SPREADS = 16


def column_statistics(weight: Tensor) -> tuple[Tensor, Tensor]:
    pieces = weight.split(PACKED_AT_ONCE)
    mean = torch.stack([piece.float().sum(dim=0) for piece in pieces]).sum(dim=0) / len(weight)
    total, peak = torch.zeros_like(mean), torch.zeros_like(mean)
    for piece in pieces:
        squares = (piece.float() - mean).square_()
        total, peak = total + squares.sum(dim=0), peak.maximum(squares.amax(dim=0))
    return mean, (total / len(weight)).maximum(peak / MOST_SPREADS**2).sqrt().clamp(min=1e-12)


def pair_gates(weight: Tensor, lanes: int) -> Tensor:
    """Put each vector of gates beside the outputs that it multiplies, so that one panel holds both."""
    halves: Tensor = weight.unflatten(0, (2, -1))
    halves = pad(halves, (0, 0, 0, -halves.shape[1] % lanes))
    return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1).flatten(0, 2)


def as_floats(tensor: Tensor) -> Tensor:
    return tensor.detach().float().contiguous()


def pack(
    program: _native.Program,
    weight: Tensor,
    bias: Tensor | None,
    widen: Callable[[Tensor], Tensor] = as_floats,
) -> _native.Matrix:
    packed = program.matrix(len(weight), weight.shape[1], None if bias is None else as_floats(bias))
    for first in range(0, len(weight), PACKED_AT_ONCE):
        program.pack(packed, first, widen(weight[first : first + PACKED_AT_ONCE]))
    return packed


def pack_delta(program: _native.Program, matrix: _native.Matrix, delta: Delta, gated: bool) -> _native.Delta:
    """A delta stays in float32. It is small, and a gated one is laid out like its matrix."""

    def by_output(values: Tensor) -> Tensor:
        return as_floats(pair_gates(values, program.lanes) if gated else values)

    scale, shift = (
        None if each is None else by_output(each[:, None])[:, 0] for each in (delta.scale, delta.shift)
    )
    return program.delta(matrix, as_floats(delta.down), by_output(delta.up), scale, shift)

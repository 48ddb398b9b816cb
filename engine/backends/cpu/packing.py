"""Prepares weights for the native kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.backends.cpu import _native
from engine.models.operations import AdapterDelta

# About this many weights are widened at a time. Larger pieces would each take fresh pages from the system.
PACKED_AT_ONCE = 1 << 20
# The rows of a table that are summed at a time. The bits of int8 depend on it.
SUMMED_AT_ONCE = 1024
# A column's spread is raised until no weight is further than this many spreads from the column's mean.
# A larger outlier would coarsen the int8 scale of its whole group.
MOST_SPREADS = 16


def column_statistics(weight: Tensor) -> tuple[Tensor, Tensor]:
    pieces = weight.split(SUMMED_AT_ONCE)
    mean = torch.stack([piece.float().sum(dim=0) for piece in pieces]).sum(dim=0) / len(weight)
    total, peak = torch.zeros_like(mean), torch.zeros_like(mean)
    for piece in pieces:
        squares = (piece.float() - mean).square_()
        total, peak = total + squares.sum(dim=0), peak.maximum(squares.amax(dim=0))
    return mean, (total / len(weight)).maximum(peak / MOST_SPREADS**2).sqrt().clamp(min=1e-12)


def pair_gates(weight: Tensor, lanes: int) -> Tensor:
    """Put each vector of gates beside the outputs that it multiplies, so that one panel holds both."""
    return paired(weight.unflatten(0, (2, -1)), lanes)


def paired(halves: Tensor, lanes: int) -> Tensor:
    if padding := -halves.shape[1] % lanes:
        halves = pad(halves, (0, 0, 0, padding))
    return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1).flatten(0, 2)


def packed_outputs(weight: Tensor, gated: bool, lanes: int) -> int:
    """With a gated matrix's padding."""
    return len(weight) + -len(weight) % (2 * lanes) if gated else len(weight)


def as_floats(tensor: Tensor) -> Tensor:
    return tensor.detach().float().contiguous()


def pack(
    program: _native.Program,
    matrix: _native.Matrix,
    weight: Tensor,
    gated: bool = False,
    widen: Callable[[Tensor], Tensor] = as_floats,
) -> None:
    count = (PACKED_AT_ONCE // (weight.shape[1] * _native.MAX_PANEL) + 1) * _native.MAX_PANEL
    if gated:
        halves = weight.unflatten(0, (2, -1)).split(count // 2, dim=1)
        pieces = (paired(each, program.lanes) for each in halves)
    else:
        pieces = (each for each in weight.split(count))
    for index, piece in enumerate(pieces):
        program.pack(matrix, index * count, widen(piece))


def pack_delta(
    program: _native.Program, matrix: _native.Matrix, delta: AdapterDelta, gated: bool
) -> _native.AdapterDelta:
    """A delta stays in float32. It is small, and a gated one is laid out like its matrix."""

    def by_output(values: Tensor) -> Tensor:
        return as_floats(pair_gates(values, program.lanes) if gated else values)

    scale, shift = (
        None if each is None else by_output(each[:, None])[:, 0] for each in (delta.scale, delta.shift)
    )
    return program.delta(matrix, as_floats(delta.down), by_output(delta.up), scale, shift)

"""The native back end's operations. Calling one computes nothing: it is recorded in a program."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.backends.cpu import _native
from engine.models.architecture import Activation, Rotary
from engine.models.operations import Index

# Weights are widened to float32 this many outputs at a time, never a whole table at once.
PACKED_AT_ONCE = 1024
# A column's spread is raised until no weight is further than this many spreads from the column's mean.
# A larger outlier would coarsen the int8 scale of its whole group.
MOST_SPREADS = 16


@dataclass(frozen=True)
class Recorded:
    """The rows that an operation will have written when the program runs."""

    buffer: _native.Buffer
    part_of: "Recorded | None" = None  # keeps the whole in use while these columns are


class NativeOps:
    def __init__(self, program: _native.Program) -> None:
        self.program = program
        self._idle: defaultdict[int, list[_native.Buffer]] = defaultdict(list)

    def rows(self, width: int) -> Recorded:
        """A buffer for a result. It is reused once the decoder drops it, to stay in the CPU's cache."""
        idle = self._idle[width]
        rows = Recorded(idle.pop() if idle else self.program.buffer(width))
        weakref.finalize(rows, idle.append, rows.buffer).atexit = False
        return rows

    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> "NativeMatrix":
        width = len(weight) // 2 if gated else len(weight)
        if gated:
            weight = pair_gates(weight, self.program.lanes)
            bias = None if bias is None else pair_gates(bias[:, None], self.program.lanes)[:, 0]
        packed = self._pack(weight, bias, as_floats)
        return NativeMatrix(self, packed, width, _native.Activation[activation or "none"], gated)

    def table(self, weight: Tensor) -> "NativeTable":
        """The columns are standardised before they are quantised.

        In GPT-2 some columns are nearly constant and are multiplied by huge activations.
        Plain int8 would round away the small differences between their rows.
        """
        mean, spread = column_statistics(weight)
        packed = self._pack(weight, None, lambda rows: as_floats((rows.float() - mean).div_(spread)))
        return NativeTable(self, packed, len(weight), mean, spread)

    def _pack(self, weight: Tensor, bias: Tensor | None, widen: Callable[[Tensor], Tensor]) -> _native.Matrix:
        packed = self.program.matrix(len(weight), weight.shape[1], None if bias is None else as_floats(bias))
        for first in range(0, len(weight), PACKED_AT_ONCE):
            self.program.pack(packed, first, widen(weight[first : first + PACKED_AT_ONCE]))
        return packed

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, center: bool
    ) -> Callable[[Recorded], Recorded]:
        scale = self.program.constant(as_floats(weight))
        shift = None if bias is None else self.program.constant(as_floats(bias))

        def record(x: Recorded) -> Recorded:
            out = self.rows(x.buffer.width)
            self.program.norm(x.buffer, scale, shift, epsilon, center, out.buffer)
            return out

        return record

    def add(self, a: Recorded, b: Recorded) -> Recorded:
        out = self.rows(a.buffer.width)
        self.program.add(a.buffer, b.buffer, out.buffer)
        return out

    def split(self, x: Recorded, widths: Sequence[int]) -> list[Recorded]:
        return [Recorded(x.buffer.columns(sum(widths[:i]), width), x) for i, width in enumerate(widths)]

    def angles(self, rotary: Rotary) -> Recorded:
        out = self.rows(2 * len(rotary.frequencies))
        self.program.angles(self.program.constant(torch.tensor(rotary.frequencies)), rotary.scale, out.buffer)
        return out

    def rotate(self, heads: Recorded, head_width: int, angles: Recorded) -> Recorded:
        self.program.rotate(heads.buffer, head_width, angles.buffer)
        return heads

    def attention(
        self,
        queries: Recorded,
        keys: Recorded,
        values: Recorded,
        layer: int,
        window: int | None,
        scale: float,
    ) -> Recorded:
        out = self.rows(queries.buffer.width)
        self.program.attention(
            queries.buffer, keys.buffer, values.buffer, layer, window or 0, scale, out.buffer
        )
        return out

    def keep_sampled(self, x: Recorded) -> Recorded:
        out = self.rows(x.buffer.width)
        self.program.keep_sampled(x.buffer, out.buffer)
        return out


@dataclass(frozen=True)
class NativeMatrix:
    ops: NativeOps
    packed: _native.Matrix
    outputs: int
    activation: _native.Activation
    gated: bool

    def __call__(self, x: Recorded, /, residual: Recorded | None = None) -> Recorded:
        out = self.ops.rows(self.outputs)
        added = residual.buffer if residual else None
        self.ops.program.linear(x.buffer, self.packed, self.activation, self.gated, added, out.buffer, None)
        return out


@dataclass(frozen=True)
class NativeTable:
    """weight = packed × spread + mean"""

    ops: NativeOps
    packed: _native.Matrix
    rows: int
    mean: Tensor
    spread: Tensor

    def __call__(self, x: Recorded, /) -> Recorded:
        program, scaled, out = self.ops.program, self.ops.rows(len(self.mean)), self.ops.rows(self.rows)
        program.affine(x.buffer, program.constant(self.spread), None, scaled.buffer)
        common = program.constant(self.mean / self.spread)
        program.linear(scaled.buffer, self.packed, _native.Activation.none, False, None, out.buffer, common)
        return out

    def embed(self, index: Index, scale: float = 1.0) -> Recorded:
        program, out = self.ops.program, self.ops.rows(len(self.mean))
        program.embed(self.packed, index == "position", scale, out.buffer)
        program.affine(
            out.buffer, program.constant(self.spread), program.constant(self.mean * scale), out.buffer
        )
        return out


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

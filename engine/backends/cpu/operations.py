"""The native back end's operations. Calling one computes nothing: it is recorded in a program."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.backends.cpu import _native
from engine.backends.cpu.cache import TABLES
from engine.backends.cpu.packing import as_floats, column_statistics, pack, pack_delta, pair_gates
from engine.backends.kv_layout import KVLayout
from engine.models.architecture import Activation, DeltaNetShape, ExpertsShape, QueryGrowth, Rotary
from engine.models.operations import Delta, DeltaRule, Index


@dataclass(frozen=True)
class Recorded:
    """The rows that an operation will have written when the program runs."""

    buffer: _native.Buffer
    part_of: "Recorded | None" = None  # keeps the whole in use while these columns are


class NativeOps:
    def __init__(self, program: _native.Program, layout: KVLayout) -> None:
        self.program = program
        self._layout = layout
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
        deltas: Sequence[Delta | None] = (),
    ) -> "NativeMatrix":
        width = len(weight) // 2 if gated else len(weight)
        if gated:
            weight = pair_gates(weight, self.program.lanes)
            bias = None if bias is None else pair_gates(bias[:, None], self.program.lanes)[:, 0]
        packed = pack(self.program, weight, bias)
        packed_deltas = [pack_delta(self.program, packed, each, gated) if each else None for each in deltas]
        return NativeMatrix(self, packed, width, native_activation(activation), gated, packed_deltas)

    def table(self, weight: Tensor) -> "NativeTable":
        """The columns are standardised before they are quantised.

        In GPT-2 some columns are nearly constant and are multiplied by huge activations.
        Plain int8 would round away the small differences between their rows.
        """
        mean, spread = column_statistics(weight)
        packed = pack(self.program, weight, None, lambda rows: as_floats((rows.float() - mean).div_(spread)))
        return NativeTable(self, packed, len(weight), mean, spread)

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

    def experts(
        self, shape: ExpertsShape, inputs: Iterable[Tensor], outputs: Iterable[Tensor], activation: Activation
    ) -> Callable[[Recorded, Recorded], Recorded]:
        mixture = _native.Mixture(
            [self.matrix(weight, None, activation, gated=True).packed for weight in inputs],
            [self.matrix(weight).packed for weight in outputs],
            native_activation(activation),
            shape.active,
            shape.renormalize,
        )

        def record(x: Recorded, router_logits: Recorded) -> Recorded:
            out = self.rows(x.buffer.width)
            self.program.experts(x.buffer, router_logits.buffer, mixture, out.buffer)
            return out

        return record

    def convolution(
        self, taps: Tensor, bias: Tensor | None, activation: Activation | None = None
    ) -> Callable[[Recorded], Recorded]:
        weights = self.program.constant(as_floats(pad(taps.T, (0, -len(taps) % _native.MAX_PANEL))).flatten())
        shift = None if bias is None else self.program.constant(as_floats(bias))

        def record(x: Recorded) -> Recorded:
            out = self.rows(x.buffer.width)
            self.program.convolution(x.buffer, weights, shift, native_activation(activation), out.buffer)
            return out

        return record

    def delta_rule(self, shape: DeltaNetShape, rates: Tensor, decay_biases: Tensor) -> DeltaRule[Recorded]:
        constants = [self.program.constant(as_floats(each)) for each in (rates, decay_biases)]

        def record(*inputs: Recorded) -> Recorded:
            out = self.rows(shape.value_heads * shape.value_width)
            self.program.delta_rule([each.buffer for each in inputs], constants, shape.key_heads, out.buffer)
            return out

        return record

    def by_adapter(
        self, branches: Mapping[tuple[int, ...], Callable[..., Recorded]], *inputs: Recorded
    ) -> Recorded:
        results = {}
        for adapters, branch in branches.items():
            self.program.record_only_for(adapters)
            results[adapters] = branch(*inputs)
        out = self.rows(max(result.buffer.width for result in results.values()))
        for adapters, result in results.items():
            self.program.record_only_for(adapters)
            self.program.copy(result.buffer, out.buffer.columns(0, result.buffer.width))
        self.program.record_only_for(())
        return out

    def scale(self, x: Recorded, factor: float) -> Recorded:
        out = self.rows(x.buffer.width)
        self.program.affine(
            x.buffer, self.program.constant(torch.full((x.buffer.width,), factor)), None, out.buffer
        )
        return out

    def gate(self, x: Recorded, gates: Recorded, activation: Activation | None = None) -> Recorded:
        out = self.rows(x.buffer.width)
        self.program.gate(x.buffer, gates.buffer, native_activation(activation), out.buffer)
        return out

    def soft_cap(self, x: Recorded, cap: float) -> Recorded:
        self.program.soft_cap(x.buffer, cap)
        return x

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

    def position_scale(self, growth: QueryGrowth) -> Recorded:
        out = self.rows(1)
        self.program.position_scale(growth.rate, growth.period, out.buffer)
        return out

    def rotate(self, heads: Recorded, head_width: int, angles: Recorded) -> Recorded:
        self.program.rotate(heads.buffer, head_width, angles.buffer)
        return heads

    def store(self, keys: Recorded, values: Recorded, layer: int) -> None:
        kind, index, _ = self._layout.places[layer]
        self.program.store(keys.buffer, values.buffer, TABLES[kind], index)

    def attention(
        self, queries: Recorded, layer: int, scale: float, soft_cap: float | None = None
    ) -> Recorded:
        kind, index, stored = self._layout.places[layer]
        out = self.rows(queries.buffer.width)
        self.program.attention(
            queries.buffer, TABLES[kind], index, stored.window or 0, scale, soft_cap or 0, out.buffer
        )
        return out

    def keep_sampled(self, *tables: Recorded) -> list[Recorded]:
        kept = [self.rows(table.buffer.width) for table in tables]
        self.program.keep_sampled([each.buffer for each in tables], [each.buffer for each in kept])
        return kept


@dataclass(frozen=True)
class NativeMatrix:
    ops: NativeOps
    packed: _native.Matrix
    outputs: int
    activation: _native.Activation
    gated: bool
    deltas: Sequence[_native.Delta | None] = ()

    def __call__(self, x: Recorded, /, residual: Recorded | None = None) -> Recorded:
        out = self.ops.rows(self.outputs)
        added = residual.buffer if residual else None
        self.ops.program.linear(
            x.buffer, self.packed, self.activation, self.gated, added, out.buffer, None, self.deltas
        )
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

    def embed_previous(self) -> Recorded:
        program, out = self.ops.program, self.ops.rows(len(self.mean))
        spread, mean = program.constant(self.spread), program.constant(self.mean)
        program.embed_previous(self.packed, spread, mean, out.buffer)
        return out


def native_activation(activation: Activation | None) -> _native.Activation:
    return _native.Activation[activation or "none"]

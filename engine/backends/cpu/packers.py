"""Puts a network's matrices into a program, each in the format that its precision calls for."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.packing import as_floats, column_statistics, pack, packed_outputs, pair_gates
from engine.models.stored_tensor import LazyMatrix, Run

# About this many of a matrix's rows tell the sizes of its columns well enough.
SAMPLED_ROWS = 512
# Another language or subject may use an input that the sample left idle. So this share of the mean size is
# added to every size, as noise would be.
BACKGROUND_SIZE = 0.45


class Request(NamedTuple):
    """A matrix to be packed, and how it will be used."""

    weight: LazyMatrix
    bias: Tensor | None = None
    gated: bool = False
    is_table: bool = False
    may_split: bool = False  # into parts of different formats


class PartShape(NamedTuple):
    format: str
    outputs: int  # with a gated matrix's padding
    factor: float = 1.0


class Part(NamedTuple):
    shape: PartShape
    matrix: _native.Matrix


@dataclass(frozen=True)
class Packed:
    number: int  # matrices are numbered in the order of packing, which is the same on every load
    shape: tuple[int, int]
    parts: list[Part]  # their outputs stand side by side
    statistics: Tensor | None = None  # of a standardised table: each column's mean, then its spread


class Packer(ABC):
    def __init__(self) -> None:
        self.packed: list[Packed] = []

    def pack(self, program: _native.Program, request: Request) -> Packed:
        if request.gated and request.bias is not None:
            request = request._replace(bias=pair_gates(request.bias[:, None], program.lanes)[:, 0])
        self.packed.append(self._pack(program, request, len(self.packed)))
        return self.packed[-1]

    def share_in(self, format_name: str) -> float:
        """Of all the weights that have been packed."""
        weights: Counter[str] = Counter()
        for packed in self.packed:
            for part in packed.parts:
                weights[part.shape.format] += part.shape.outputs * packed.shape[1]
        return weights[format_name] / max(weights.total(), 1)

    def observe(self, program: _native.Program, packed: Packed, x: _native.Buffer) -> None:  # noqa: B027
        """Called as a product is recorded, with its input."""

    @abstractmethod
    def _pack(self, program: _native.Program, request: Request, number: int) -> Packed: ...


def allocate(program: _native.Program, request: Request, shapes: list[PartShape]) -> list[Part]:
    biases: list[Tensor | None] = [None] * len(shapes)
    if request.bias is not None:
        biases = list(as_floats(request.bias).split([shape.outputs for shape in shapes]))
    inputs = request.weight.inputs
    return [
        Part(shape, program.matrix(shape.outputs, inputs, bias, _native.Format[shape.format], shape.factor))
        for shape, bias in zip(shapes, biases, strict=True)
    ]


class Int8Packer(Packer):
    def _pack(self, program: _native.Program, request: Request, number: int) -> Packed:
        weight = request.weight.read()
        outputs = packed_outputs(weight, request.gated, program.lanes)
        [part] = allocate(program, request, [PartShape("int8", outputs)])
        if not request.is_table:
            pack(program, part.matrix, weight, request.gated)
            return Packed(number, request.weight.shape, [part])
        # In GPT-2's embedding, some columns are nearly constant and are multiplied by huge activations.
        # Plain int8 would round away the small differences between their rows.
        mean, spread = column_statistics(weight)
        pack(program, part.matrix, weight, widen=lambda rows: as_floats((rows.float() - mean).div_(spread)))
        return Packed(number, request.weight.shape, [part], torch.stack([mean, spread]))


class LowBitPacker(Int8Packer):
    """Rows that the file has in a low-bit format keep it. Any others become int8."""

    def _pack(self, program: _native.Program, request: Request, number: int) -> Packed:
        weight = request.weight
        runs = weight.read_runs() if weight.read_runs else []
        if not runs or not can_stay(runs, request):
            return super()._pack(program, request, number)
        if request.gated:
            runs = [run._replace(rows=pair_gates(run.rows, program.lanes)) for run in runs]
        shapes = [PartShape(run.low_bit_format or "int8", len(run.rows), weight.runs_factor) for run in runs]
        parts = allocate(program, request, shapes)
        for part, run in zip(parts, runs, strict=True):
            if run.low_bit_format:
                program.pack(part.matrix, 0, run.rows.contiguous())
            else:
                pack(program, part.matrix, run.rows.float() * weight.runs_factor)
        return Packed(number, request.weight.shape, parts)


def can_stay(runs: list[Run], request: Request) -> bool:
    if len(runs) == 1:
        return runs[0].low_bit_format is not None
    # A product writes whole panels, so each part must start on one.
    return request.may_split and not any(len(run.rows) % _native.MAX_PANEL for run in runs[:-1])


class InputStatistics:
    """Each token gets a scale of its own, so it counts by its direction and not by its length.

    Otherwise the huge activations of a sequence's first position would outweigh all the others.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._shares: NDArray[numpy.float64] = numpy.zeros(1)  # each input's share of a row's squares, summed

    def add(self, x: NDArray[numpy.float32]) -> None:
        if not numpy.isfinite(x).all():
            return
        squares = numpy.square(x, dtype=numpy.float64)
        self._shares = self._shares + (squares / (squares.sum(axis=1, keepdims=True) + 1e-30)).sum(axis=0)
        self.rows += len(x)

    @property
    def sizes(self) -> Tensor:
        return torch.from_numpy(self._shares).sqrt().float()


class MeasuringPacker(Int8Packer):
    """Its program also measures the inputs of its products."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: defaultdict[int, InputStatistics] = defaultdict(InputStatistics)  # by matrix number

    def observe(self, program: _native.Program, packed: Packed, x: _native.Buffer) -> None:
        statistics = self.inputs[packed.number]
        program.call(lambda views: statistics.add(views[0]), [x])


class W8a8Packer(Int8Packer):
    """What was not measured stays int8: the tables, which would cost more accuracy, and the experts."""

    def __init__(self, inputs: Mapping[int, InputStatistics]) -> None:
        super().__init__()
        self._inputs = {number: each for number, each in inputs.items() if each.rows}

    def _pack(self, program: _native.Program, request: Request, number: int) -> Packed:
        if number not in self._inputs:
            return super()._pack(program, request, number)
        weight = request.weight.read()
        outputs = packed_outputs(weight, request.gated, program.lanes)
        [part] = allocate(program, request, [PartShape("w8a8", outputs)])
        program.calibrate(part.matrix, smoothing_factors(weight, self._inputs[number].sizes))
        pack(program, part.matrix, weight, request.gated)
        return Packed(number, request.weight.shape, [part])


def smoothing_factors(weight: Tensor, input_sizes: Tensor) -> Tensor:
    """What to multiply each input by, so that it and its column of weights share their unevenness equally."""
    weight_sizes = weight[:: len(weight) // SAMPLED_ROWS + 1].float().square().sum(dim=0).sqrt()
    return (relative(weight_sizes) / relative(input_sizes)).sqrt()


def relative(sizes: Tensor) -> Tensor:
    return ((sizes / sizes.mean()).nan_to_num(1).square() + BACKGROUND_SIZE**2).sqrt()

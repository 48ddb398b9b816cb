"""Measures what each matrix is given, and packs it for int8 activations accordingly."""

from collections import defaultdict
from collections.abc import Mapping

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.packers import Int8Packer, Packed, PartShape, Request, allocate
from engine.backends.cpu.packing import pack, packed_outputs

# About this many of a matrix's rows tell the sizes of its columns well enough.
SAMPLED_ROWS = 512
# Another language or subject may use an input that the sample left idle. So this share of the mean size is
# added to every size, as noise would be.
BACKGROUND_SIZE = 0.45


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

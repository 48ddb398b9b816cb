"""The native back end's primitives for traced networks. Like its operations, they are only recorded."""

from collections.abc import Callable

import torch
from numpy import float32
from numpy.typing import NDArray
from torch import Tensor

from engine.backends.cpu import _native
from engine.backends.cpu.operations import NativeOps, Recorded
from engine.backends.cpu.packing import as_floats
from engine.models.operations import Index
from engine.models.traced.primitives import Function, RowFunction


class NativePrimitives:
    def __init__(self, ops: NativeOps) -> None:
        self._ops = ops
        self._program = ops.program

    def constant(self, values: Tensor) -> Callable[[], Recorded]:
        # A constant's rows all lie at one address, so nothing needs to be recorded.
        rows = Recorded(self._program.constant(as_floats(values)))
        return lambda: rows

    def lookup(self, table: Tensor, index: Index) -> Callable[[], Recorded]:
        stored, width = self._program.constant(as_floats(table).flatten()), table.shape[1]

        def record() -> Recorded:
            out = self._ops.rows(width)
            self._program.lookup(stored, index == "position", out.buffer)
            return out

        return record

    def gather(self, columns: Tensor) -> Callable[..., Recorded]:
        def record(*sources: Recorded) -> Recorded:
            out = self._ops.rows(len(columns))
            self._program.gather([each.buffer for each in sources], columns.tolist(), out.buffer)
            return out

        return record

    def elementwise(self, function: Function) -> Callable[..., Recorded]:
        def record(*inputs: Recorded) -> Recorded:
            buffers = [each.buffer for each in inputs]
            out = self._ops.rows(buffers[0].width)
            if function in _native.Activation.__members__:
                ones = self._program.constant(torch.ones(out.buffer.width))
                self._program.gate(ones, buffers[0], _native.Activation[function], out.buffer)
            else:
                self._program.elementwise(_native.Function[function], buffers, out.buffer)
            return out

        return record

    def sums(self, slices: int) -> Callable[[Recorded], Recorded]:
        def record(x: Recorded) -> Recorded:
            out = self._ops.rows(slices)
            self._program.sums(x.buffer, out.buffer)
            return out

        return record

    def in_torch(self, function: RowFunction, width: int) -> Callable[..., Recorded]:
        def run(views: list[NDArray[float32]]) -> None:
            # Torch's bits may depend on the number of rows, so each row gets a call of its own.
            for out, *inputs in zip(*(torch.from_numpy(view).split(1) for view in views), strict=True):
                out.copy_(function(*inputs))

        def record(*inputs: Recorded) -> Recorded:
            out = self._ops.rows(width)
            self._program.call(run, [each.buffer for each in (out, *inputs)])
            return out

        return record

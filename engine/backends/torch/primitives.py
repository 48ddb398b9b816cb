"""The primitives of traced networks, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.backends.torch.matrix import ACTIVATIONS
from engine.backends.torch.operations import TorchOps
from engine.models.operations import Index
from engine.models.traced.primitives import Function, RowFunction

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{str(name): function for name, function in ACTIVATIONS.items()},
    "power": torch.pow,
    "greater": lambda a, b: (a > b).to(a.dtype),
    "greater_equal": lambda a, b: (a >= b).to(a.dtype),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


class TorchPrimitives:
    def __init__(self, ops: TorchOps) -> None:
        self._ops = ops

    def constant(self, values: Tensor) -> Callable[[], Tensor]:
        row = self._ops.place(values)
        return lambda: row.expand(len(self._ops.step.tokens), -1)

    def lookup(self, table: Tensor, index: Index) -> Callable[[], Tensor]:
        placed = self._ops.table(table)
        return lambda: placed.embed(index)

    def gather(self, columns: Tensor) -> Callable[..., Tensor]:
        placed = self._ops.place(columns, torch.long)
        return lambda *sources: torch.cat(sources, dim=1).index_select(1, placed)

    def elementwise(self, function: Function) -> Callable[..., Tensor]:
        """The other functions have the same names in torch."""
        return FUNCTIONS.get(function) or getattr(torch, function)

    def sums(self, slices: int) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.unflatten(x, 1, (slices, -1)).sum(dim=2)

    def in_torch(self, function: RowFunction, width: int) -> Callable[..., Tensor]:
        def run(*inputs: Tensor) -> Tensor:
            first = inputs[0]
            return function(*inputs).to(first.dtype) if len(first) else first.new_empty(0, width)

        return run

"""Gets a class past the places where it reads a tensor's value, which export alone cannot do.

A class may test a buffer to see whether it is filled, or call `item` on a learned number. Each such read is
answered as in a real call. The tensors that were read are exported too, so that the answers can be checked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from engine.loading.user.tracing.values import Untraceable

READS = {"__bool__", "__float__", "__index__", "__int__", "item", "tolist"}
BRANCHES_ON_VALUES = "its branches or its shapes depend on the values that it computes"


class Read(NamedTuple):
    method: str
    answer: Any

    def holds_for(self, tensor: Tensor) -> bool:
        return bool(getattr(tensor, self.method)() == self.answer)


class Interceptor(TorchFunctionMode):
    def __init__(self, on_read: Callable[[str, Tensor], Any]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        return self._on_read(name, args[0]) if name in READS else func(*args, **(kwargs or {}))


def record_reads(module: nn.Module, ids: Tensor) -> list[Read]:
    reads: list[Read] = []

    def record(method: str, tensor: Tensor) -> Any:
        reads.append(Read(method, getattr(tensor, method)()))
        return reads[-1].answer

    with Interceptor(record):
        module(ids)
    return reads


class WithReadsAnswered(nn.Module):
    """Returns the module's result, and then each tensor that it read."""

    def __init__(self, module: nn.Module, reads: list[Read]) -> None:
        super().__init__()
        self.module = module
        self._answers = [read.answer for read in reads]

    def forward(self, ids: Tensor) -> list[Tensor]:
        tensors: list[Tensor] = []

        def answer(method: str, tensor: Tensor) -> Any:
            if len(tensors) == len(self._answers):
                raise Untraceable(BRANCHES_ON_VALUES)
            tensors.append(tensor.clone())
            return self._answers[len(tensors) - 1]

        with Interceptor(answer):
            return [self.module(ids), *tensors]

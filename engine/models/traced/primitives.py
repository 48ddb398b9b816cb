"""The small operations that a traced network needs, beside the decoder's."""

from collections.abc import Callable
from typing import Literal, Protocol

from torch import Tensor

from engine.models.architecture import Activation
from engine.models.operations import Index, Rows

Unary = Literal["tanh", "erf", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "abs"]
Binary = Literal["add", "subtract", "multiply", "divide", "maximum", "minimum", "power"]
Comparison = Literal["greater", "greater_equal"]  # each gives 1 or 0
Function = Activation | Unary | Binary | Comparison | Literal["where"]
# Takes tensors of [rows, width], and returns one. A row's result depends on that row alone.
RowFunction = Callable[..., Tensor]


class Primitives(Protocol[Rows]):
    """None of these overwrites its inputs."""

    def constant(self, values: Tensor) -> Callable[[], Rows]:
        """The same values in every row."""

    def lookup(self, table: Tensor, index: Index) -> Callable[[], Rows]:
        """The table's row for each token, or for each position. It is never quantised."""

    def gather(self, columns: Tensor) -> Callable[..., Rows]:
        """Picks these columns from its inputs, counted as if the inputs stood side by side."""

    def elementwise(self, function: Function) -> Callable[..., Rows]:
        """Its inputs are equally wide."""

    def sums(self, slices: int) -> Callable[[Rows], Rows]:
        """Cuts each row into this many equal slices, and sums each."""

    def in_torch(self, function: RowFunction, width: int) -> Callable[..., Rows]:
        """Runs what no back end has a kernel for. `width` is that of the result."""

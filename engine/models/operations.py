"""The operations that a network is made of.

`Rows` is a back end's own handle on a table with a row for each token of the step.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

from torch import Tensor

from engine.models.architecture import Activation, Rotary

Rows = TypeVar("Rows")
Index = Literal["token", "position"]


class Matrix(Protocol[Rows]):
    def __call__(self, x: Rows, /, residual: Rows | None = None) -> Rows:
        """activation(x @ weight.T + bias) + residual"""


class Table(Protocol[Rows]):
    def __call__(self, x: Rows, /) -> Rows:
        """x @ weight.T"""

    def embed(self, index: Index, scale: float = 1.0) -> Rows:
        """The weight's row for each token, or for each position."""


class Operations(Protocol[Rows]):
    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Matrix[Rows]:
        """If `gated`, the first half of the outputs is activated and multiplies the second."""

    def table(self, weight: Tensor) -> Table[Rows]:
        """A matrix with a row for each token, or for each position."""

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, center: bool
    ) -> Callable[[Rows], Rows]:
        """RMS norm, or layer norm if `center`, over each slice of a row that is as wide as the weight."""

    def add(self, a: Rows, b: Rows) -> Rows: ...

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]: ...

    def angles(self, rotary: Rotary) -> Rows:
        """Each position's cosines, then its sines."""

    def rotate(self, heads: Rows, head_width: int, angles: Rows) -> Rows:
        """Apply RoPE, pairing dimension i of each head with dimension i + pairs. May overwrite `heads`."""

    def attention(
        self, queries: Rows, keys: Rows, values: Rows, layer: int, window: int | None, scale: float
    ) -> Rows:
        """Store the keys and values, then attend causally over each sequence's blocks."""

    def keep_sampled(self, x: Rows) -> Rows:
        """Drop the rows that need no logits. From here on, operations see only those that do."""

"""What the loop asks of whatever runs the model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

BLOCK_TOKENS = 16


class Span(NamedTuple):
    """Consecutive tokens of one sequence, to be run in this step."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: list[int]  # the sequence's KV blocks
    sampled: int  # how many of the last tokens need logits


class Draw(NamedTuple):
    """One choice of a token. The filters apply in the order of their fields."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    uniform: float  # in [0, 1); picks among the surviving tokens, laid out in order of id


class Runner(Protocol):
    @property
    def max_rows(self) -> int:
        """The most tokens that one step may hold."""

    @property
    def row_cost(self) -> float:
        """What one more row adds to a step of one row, as a share of it. From 1 up, nothing is drafted."""

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Run one step. Returns float32 logits for the sampled rows, valid until the next step.

        In each layer all keys and values are stored before any is read, so a span may use
        blocks that another span of the same step fills.
        """

    def draw(self, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """Choose a token from each of the given rows."""

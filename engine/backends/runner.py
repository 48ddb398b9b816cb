"""What the loop asks of whatever runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

BLOCK_TOKENS = 16


class History:
    """All of a sequence so far, for a runner that keeps no blocks."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens = list(tokens)
        self.frames: dict[int, list[int]] = {}  # the codes that are fed back, by their token's position


class Span(NamedTuple):
    """Consecutive tokens of one sequence, to be run in this step."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: list[int]  # the sequence's KV blocks
    sampled: int  # how many of the last tokens need logits
    history: History = History()


class Draw(NamedTuple):
    """One choice of a token. The filters apply in the order of their fields."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    uniform: float  # in [0, 1); picks among the surviving tokens, laid out in order of id


class Runner(ABC):
    max_rows: int  # the most tokens that one step may hold
    block_bytes: int
    shares_blocks = True
    # What one more row adds to a step of one row, as a share of it. From 1 up, nothing is drafted,
    # as is right wherever a row's bits depend on the others.
    row_cost = 1.0

    def reserve(self, blocks: int) -> None:  # noqa: B027
        """Called once, with the number of blocks that spans may use."""

    @abstractmethod
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Run one step. Returns float32 logits for the sampled rows, valid until the next step.

        In each layer all keys and values are stored before any is read, so a span may use
        blocks that another span of the same step fills.
        """

    @abstractmethod
    def draw(self, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """Choose a token from each of the given rows."""

    def prepare_blocks(self, blocks: Sequence[int]) -> None:  # noqa: B027
        """Called between steps, with blocks that are about to be written from outside."""

    def read_block(self, block: int) -> bytes:
        """If it `shares_blocks`. Like `write_block`, it is called from another thread, while steps run."""
        raise NotImplementedError

    def write_block(self, block: int, content: memoryview) -> None:
        raise NotImplementedError

    def frame(self, row: int) -> Tensor:
        """For a model that speaks in frames: the codes that go with a row of logits, or their logits."""
        raise NotImplementedError

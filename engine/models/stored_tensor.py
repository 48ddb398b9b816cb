"""A tensor in a checkpoint, which has not been read yet."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from engine.models.lazy_matrix import LazyMatrix, ReadRuns, Run, pick_rows, picking


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    # If any rows are low-bit, this gives them as they are stored. A stack's rows follow one another.
    read_runs: ReadRuns | None = None

    def runs(self) -> list[Run]:
        return self.read_runs() if self.read_runs else [Run(None, self.read())]

    def read_once(self) -> "StoredTensor":
        """What is read stays in memory as long as the result does."""
        return StoredTensor(self.shape, cache(self.read), self.read_runs and cache(self.read_runs))

    def rows(self, order: Sequence[int]) -> "StoredTensor":
        def indices() -> Tensor:
            return torch.tensor(order)

        read_runs = self.read_runs and picking(self.read_runs, indices)
        return StoredTensor((len(order), *self.shape[1:]), lambda: self.read()[indices()], read_runs)

    def layer(self, index: int) -> "StoredTensor":
        """One matrix of a stack."""
        height = self.shape[1]
        read_runs = self.read_runs and picking(self.read_runs, lambda: torch.arange(height) + index * height)
        return StoredTensor(self.shape[1:], lambda: self.read()[index], read_runs)

    def transposed(self) -> "StoredTensor":
        return StoredTensor(self.shape[::-1], lambda: self.read().T)

    def as_matrix(self) -> LazyMatrix:
        outputs, inputs = self.shape
        return LazyMatrix(outputs, inputs, self.read, self.read_runs and self._merged_runs)

    def equals(self, other: "StoredTensor") -> bool:
        """Low-bit tensors are compared as they are stored, since widening one takes much memory."""
        if self.shape != other.shape:
            return False
        own_runs, other_runs = self.runs(), other.runs()
        return len(own_runs) == len(other_runs) and all(
            own.low_bit_format == theirs.low_bit_format and torch.equal(own.rows, theirs.rows)
            for own, theirs in zip(own_runs, other_runs, strict=True)
        )

    def _merged_runs(self) -> list[Run]:
        runs = self.runs()
        return runs if len(runs) == 1 else pick_rows(runs, torch.arange(self.shape[0]))


def joined(pieces: Sequence[StoredTensor]) -> StoredTensor:
    """The rows of each, one after another."""
    if len(pieces) == 1:
        return pieces[0]

    def read_runs() -> list[Run]:
        return [run for piece in pieces for run in piece.runs()]

    shape = (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    is_low_bit = any(piece.read_runs for piece in pieces)
    return StoredTensor(
        shape, lambda: torch.cat([piece.read() for piece in pieces]), read_runs if is_low_bit else None
    )

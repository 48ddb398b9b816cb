"""A matrix that is read only if a back end asks, either as floats or as its file holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """Consecutive rows in one format. The projections of a fused matrix may each have another."""

    low_bit_format: str | None  # as in "q4_k"
    rows: Tensor  # the bytes of that format's blocks, or with None, floats


ReadRuns = Callable[[], list[Run]]


@dataclass(frozen=True)
class LazyMatrix:
    outputs: int
    inputs: int
    read: Callable[[], Tensor]
    read_runs: ReadRuns | None = None  # None if no row is low-bit
    runs_factor: float = 1.0  # what the runs have yet to be multiplied by

    @classmethod
    def of(cls, weight: "Tensor | LazyMatrix") -> "LazyMatrix":
        return weight if isinstance(weight, LazyMatrix) else cls(len(weight), weight.shape[1], lambda: weight)

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    def scaled(self, factor: float) -> "LazyMatrix":
        if factor == 1:
            return self
        return replace(self, read=lambda: self.read().float() * factor, runs_factor=self.runs_factor * factor)

    def reordered(self, reorder: Callable[[Tensor], Tensor]) -> "LazyMatrix":
        """`reorder` permutes a tensor's first dimension."""
        read_runs = self.read_runs and picking(self.read_runs, lambda: reorder(torch.arange(self.outputs)))
        return replace(self, read=lambda: reorder(self.read()), read_runs=read_runs)


Weight = Tensor | LazyMatrix  # [outputs, inputs]


def picking(read_runs: ReadRuns, order: Callable[[], Tensor]) -> ReadRuns:
    return lambda: pick_rows(read_runs(), order())


def pick_rows(runs: Sequence[Run], order: Tensor) -> list[Run]:
    """These rows of the runs, with neighbours of one format joined."""
    lengths = torch.tensor([len(run.rows) for run in runs])
    ends = lengths.cumsum(0)
    sources, counts = torch.searchsorted(ends, order, right=True).unique_consecutive(return_counts=True)
    picked = [
        Run(runs[source].low_bit_format, runs[source].rows[indices - (ends - lengths)[source]])
        for source, indices in zip(sources.tolist(), order.split(counts.tolist()), strict=True)
    ]
    return [
        Run(low_bit_format, torch.cat([run.rows for run in neighbours]))
        for low_bit_format, neighbours in groupby(picked, key=lambda run: run.low_bit_format)
    ]

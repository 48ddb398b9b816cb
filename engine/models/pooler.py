"""Turns one input's last hidden states into its embedding, or into its score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Step = Callable[[Tensor], Tensor]


def weighted_mean(rows: Tensor) -> Tensor:
    """A later token has seen more of a causal model's input, so it counts by its position."""
    weights = torch.arange(1, len(rows) + 1, dtype=rows.dtype)
    return (rows * weights[:, None]).sum(dim=0) / weights.sum()


POOLINGS: dict[Mode, Step] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.amax(dim=0),
    "mean": lambda rows: rows.mean(dim=0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(dim=0) / len(rows) ** 0.5,
    "weightedmean": weighted_mean,
    "lasttoken": lambda rows: rows[-1],
}


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None
    activation: Step

    def __call__(self, vector: Tensor) -> Tensor:
        return self.activation(functional.linear(vector, self.weight, self.bias))


def normalize(vector: Tensor) -> Tensor:
    return vector / max(torch.linalg.vector_norm(vector).item(), 1e-12)


@dataclass(frozen=True)
class Pooler:
    """It works on each input alone, in float32, so an input's bits do not depend on its batch."""

    modes: Sequence[Mode]  # their results stand side by side
    steps: Sequence[Step] = ()

    @property
    def reads_all_rows(self) -> bool:
        return set(self.modes) != {"lasttoken"}

    def pool(self, rows: Tensor) -> Tensor:
        """[tokens, width] to [modes × width]"""
        return torch.cat([POOLINGS[mode](rows) for mode in self.modes])

    def __call__(self, rows: Tensor, dimensions: int | None = None) -> Tensor:
        vector = self.pool(rows)
        for step in self.steps:
            vector = step(vector)
        if dimensions is None or dimensions == len(vector):
            return vector
        return normalize(vector[:dimensions]) if normalize in self.steps else vector[:dimensions]

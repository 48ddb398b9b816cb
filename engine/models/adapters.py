"""Adapters that are served side by side, over one copy of their base's weights."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from engine.errors import LoadError
from engine.models.architecture import Part
from engine.models.operations import Delta, Index, Matrix, Operations, Rows, Table
from engine.models.weights import Weights, name_some, widths_by_name


class LowRank(NamedTuple):
    """The adapted weight is scale[:, None] × weight + up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: Tensor  # [outputs]; all ones, except with DoRA


class AdapterWeights:
    def __init__(
        self,
        name: str,
        merged: Weights,
        changed: Collection[str],
        low_ranks: Mapping[str, Callable[[], LowRank]],
    ) -> None:
        """`changed` names the tensors in which `merged` differs from the base. Some have a low-rank form."""
        self.name = name
        self.merged = merged
        self._changed = frozenset(changed)
        self._unclaimed = set(changed)
        self._low_ranks = low_ranks

    def claim(self, part: Part, layer: int | None) -> bool:
        """Whether the adapter changes a part. From now on, those changes count as applied."""
        names = {*self.merged.names.weights(part, layer), *self.merged.names.biases(part, layer)}
        self._unclaimed -= names
        return not self._changed.isdisjoint(names)

    def check_applied(self, used: set[str]) -> None:
        if left := self._unclaimed & used:
            raise LoadError(
                f"The adapter {self.name} changes {name_some(left)}, which models that share a base cannot "
                "differ in. Serve it alone, so that it is merged."
            )

    def delta(
        self, part: Part, layer: int | None, outputs: tuple[int, ...], inputs: int, base_bias: Tensor | None
    ) -> Delta | None:
        """The change to a fused matrix. None if the adapter replaces one of its weights whole."""
        pieces = []
        for name, width in widths_by_name(self.merged.names.weights(part, layer), outputs):
            if name in self._low_ranks:
                pieces.append(self._low_ranks[name]())
            elif name in self._changed:
                return None
            else:
                pieces.append(LowRank(torch.zeros(0, inputs), torch.zeros(width, 0), torch.ones(width)))

        # Each projection reads only its own ranks.
        ups = torch.block_diag(*(piece.up for piece in pieces))
        up = self.merged.fuse(part, layer, list(ups.split([len(piece.up) for piece in pieces])))
        scale = self.merged.fuse(part, layer, [piece.scale for piece in pieces])
        # The scale is applied to the base's outputs, which already hold the base's bias.
        shift = torch.zeros_like(scale)
        own_bias = self.merged.take_bias(part, layer, outputs)
        if own_bias is not None and base_bias is not None:
            shift = own_bias.float() - base_bias.float() * scale
        return Delta(
            down=torch.cat([piece.down for piece in pieces]),
            up=up,
            scale=scale if (scale != 1).any() else None,
            shift=shift if shift.any() else None,
        )


@dataclass(frozen=True)
class SplitMatrix(Generic[Rows]):
    """A matrix of which some adapters have their own copy."""

    ops: Operations[Rows]
    branches: Mapping[tuple[int, ...], Matrix[Rows]]

    def __call__(self, x: Rows, /, residual: Rows | None = None) -> Rows:
        inputs = [x] if residual is None else [x, residual]
        return self.ops.by_adapter(self.branches, *inputs)


@dataclass(frozen=True)
class SplitTable(Generic[Rows]):
    """A table of which some adapters have their own copy: to look rows up in, to multiply by, or both."""

    ops: Operations[Rows]
    lookups: Mapping[tuple[int, ...], Table[Rows]]
    products: Mapping[tuple[int, ...], Table[Rows]]

    def __call__(self, x: Rows, /) -> Rows:
        return self.ops.by_adapter(self.products, x)

    def embed(self, index: Index, scale: float = 1.0) -> Rows:
        return self.ops.by_adapter(
            {adapters: partial(table.embed, index, scale) for adapters, table in self.lookups.items()}
        )

    def embed_previous(self) -> Rows:
        return self.ops.by_adapter(
            {adapters: table.embed_previous for adapters, table in self.lookups.items()}
        )

"""What an adapter does to one tensor of its base."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.models.stored_tensor import StoredTensor
from engine.models.weights import LowRank


@dataclass
class Change:
    base: StoredTensor
    is_transposed: bool = False  # the tensor is [inputs, outputs]
    replacement: Tensor | None = None  # takes the base's place, before any of the following
    factors: tuple[Tensor, Tensor] | None = None  # [rank, inputs] and [outputs, rank], with the scaling
    magnitude: Tensor | None = None  # DoRA's length for each output's weights
    addend: Tensor | None = None
    token_rows: tuple[list[int], Tensor] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape if self.replacement is None else tuple(self.replacement.shape)

    @property
    def product_shape(self) -> tuple[int, ...]:
        """[outputs, inputs], after the number of experts if it is a stack of them."""
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.is_transposed else self.shape

    @property
    def is_low_rank(self) -> bool:
        return self.factors is not None and self.replacement is None and self.token_rows is None

    @property
    def is_empty(self) -> bool:
        return all(each is None for each in (self.replacement, self.factors, self.addend, self.token_rows))

    def merged(self) -> Tensor:
        """Sums are kept in float32, since a 16-bit base would round a small update away."""
        tensor = self._start()
        if self.factors:
            weight = self._with_update(tensor)
            if self.magnitude is not None:
                weight *= self._dora_scale(weight)[:, None]
            tensor = weight.mT if self.is_transposed else weight
        if self.addend is not None:
            tensor = tensor.float() + self.addend
        if self.token_rows:
            tokens, rows = self.token_rows
            tensor = tensor.float().index_copy(0, torch.tensor(tokens), rows)
        return tensor

    def low_rank(self) -> LowRank:
        assert self.factors
        down, up = self.factors
        if self.magnitude is None:
            return LowRank(down, up, torch.ones(len(up)))
        scale = self._dora_scale(self._with_update(self._start()))
        return LowRank(down, up * scale[:, None], scale)

    def _start(self) -> Tensor:
        return self.base.read() if self.replacement is None else self.replacement

    def _with_update(self, stored: Tensor) -> Tensor:
        assert self.factors
        down, up = self.factors
        return (up @ down).add_(stored.mT if self.is_transposed else stored)

    def _dora_scale(self, weight: Tensor) -> Tensor:
        assert self.magnitude is not None
        lengths: Tensor = torch.linalg.vector_norm(weight, dim=1)
        # A row of zeros, as a padded vocabulary has, stays one.
        return torch.where(lengths > 0, self.magnitude / lengths, 0)

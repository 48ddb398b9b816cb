"""Hands a layer's weights to a back end."""

from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor

from engine.models.architecture import Activation, Part
from engine.models.operations import Matrix, Operations, Rows, Table
from engine.models.weights import Weights


class LayerBuilder(Generic[Rows]):
    """With no layer, it hands over the weights outside the layers."""

    def __init__(self, ops: Operations[Rows], weights: Weights, layer: int | None = None) -> None:
        self.ops = ops
        self.shape = weights.architecture
        self.weights = weights
        self.layer = layer

    def matrix(
        self,
        part: Part,
        outputs: tuple[int, ...],
        inputs: int,
        activation: Activation | None = None,
        scale: float = 1.0,
    ) -> Matrix[Rows]:
        """`outputs` has the width of each fused projection. Two with an activation make a gated unit."""
        weight, bias = self.weights.take(part, self.layer, outputs, inputs)
        if scale != 1:
            weight = weight.float() * scale
            bias = None if bias is None else bias.float() * scale
        return self.ops.matrix(weight, bias, activation, gated=activation is not None and len(outputs) == 2)

    def table(self, part: Part, rows: int, width: int) -> Table[Rows]:
        weight, _ = self.weights.take(part, self.layer, (rows,), width)
        return self.ops.table(weight)

    def norm(self, part: Part, width: int, scale: float = 1.0) -> Callable[[Rows], Rows]:
        if not self.shape.norm_weights:
            return self.rms_norm(torch.full((width,), scale))
        weight, bias = self.weights.take(part, self.layer, (width,))
        bias = None if bias is None else bias * scale
        return self.ops.norm(weight * scale, bias, self.shape.norm_epsilon, center=self.shape.layer_norm)

    def input_norm(self, part: Part) -> Callable[[Rows], Rows]:
        """What a sublayer applies to the residual stream, which is nothing in a post-norm model."""
        return self.norm(part, self.shape.width) if self.shape.pre_norms else lambda x: x

    def rms_norm(self, weight: Tensor) -> Callable[[Rows], Rows]:
        return self.ops.norm(weight, None, self.shape.norm_epsilon, center=False)

    def values(self, part: Part, *shape: int) -> Tensor:
        """A small tensor that is neither a matrix nor a norm."""
        return self.weights.take_values(part, self.layer, shape).to(torch.float32)


class OutputProjection(Generic[Rows]):
    """Projects a sublayer's result, and adds it to the residual stream."""

    def __init__(self, build: LayerBuilder[Rows], part: Part, inputs: int, post_norm: Part) -> None:
        shape = build.shape
        self._ops = build.ops
        self._post_norm = None
        if shape.post_norms:
            self._matrix = build.matrix(part, (shape.width,), inputs)
            self._post_norm = build.norm(post_norm, shape.width, shape.residual_scale)
        else:
            self._matrix = build.matrix(part, (shape.width,), inputs, scale=shape.residual_scale)

    def __call__(self, x: Rows, residual: Rows) -> Rows:
        if self._post_norm:
            return self._ops.add(residual, self._post_norm(self._matrix(x)))
        return self._matrix(x, residual=residual)

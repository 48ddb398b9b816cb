"""The pieces of a decoder layer: a token mixer, and a feed-forward part."""

from collections.abc import Callable, Mapping
from typing import Generic, Protocol

from engine.models.architecture import Activation, Part, Rotary
from engine.models.operations import Matrix, Operations, Rows, Table
from engine.models.weights import Weights


class LayerBuilder(Generic[Rows]):
    """Hands one layer's weights to a back end. With no layer, it hands over those outside the layers."""

    def __init__(self, ops: Operations[Rows], weights: Weights, layer: int | None = None) -> None:
        self.ops = ops
        self.shape = weights.architecture
        self._weights = weights
        self._layer = layer

    def matrix(
        self, part: Part, outputs: tuple[int, ...], inputs: int, activation: Activation | None = None
    ) -> Matrix[Rows]:
        """`outputs` has the width of each fused projection. Two with an activation make a gated unit."""
        weight, bias = self._weights.take(part, self._layer, outputs, inputs)
        return self.ops.matrix(weight, bias, activation, gated=activation is not None and len(outputs) == 2)

    def table(self, part: Part, rows: int) -> Table[Rows]:
        weight, _ = self._weights.take(part, self._layer, (rows,), self.shape.width)
        return self.ops.table(weight)

    def norm(self, part: Part, width: int) -> Callable[[Rows], Rows]:
        weight, bias = self._weights.take(part, self._layer, (width,))
        return self.ops.norm(weight, bias, self.shape.norm_epsilon, center=self.shape.layer_norm)


class OutputProjection(Generic[Rows]):
    """Projects a sublayer's result, and adds it to the residual stream."""

    def __init__(self, build: LayerBuilder[Rows], part: Part, inputs: int, post_norm: Part) -> None:
        width = build.shape.width
        self._ops = build.ops
        self._matrix = build.matrix(part, (width,), inputs)
        self._post_norm = build.norm(post_norm, width) if build.shape.post_norms else None

    def __call__(self, x: Rows, residual: Rows) -> Rows:
        if self._post_norm:
            return self._ops.add(residual, self._post_norm(self._matrix(x)))
        return self._matrix(x, residual=residual)


class Mixer(Protocol[Rows]):
    """The only part of a layer in which a token sees other tokens."""

    output: OutputProjection[Rows]

    def __call__(self, x: Rows, angles: Mapping[Rotary, Rows]) -> Rows:
        """Returns the input of `output`."""


class Attention(Generic[Rows]):
    def __init__(self, build: LayerBuilder[Rows], index: int) -> None:
        self._ops = build.ops
        self._shape = shape = build.shape
        self._options = shape.layers[index]
        self._kv_layer = index
        self._norm = build.norm("attention_norm", shape.width)
        self._qkv = build.matrix("qkv", shape.qkv_widths, shape.width)
        if shape.head_norms:
            self._query_norm = build.norm("query_norm", shape.head_width)
            self._key_norm = build.norm("key_norm", shape.head_width)
        self.output = OutputProjection(build, "attention_out", shape.qkv_widths[0], "post_attention_norm")

    def __call__(self, x: Rows, angles: Mapping[Rotary, Rows]) -> Rows:
        """[rows, width] to [rows, heads × head_width]"""
        ops, shape, options = self._ops, self._shape, self._options
        queries, keys, values = ops.split(self._qkv(self._norm(x)), shape.qkv_widths)
        if shape.head_norms:
            queries = self._query_norm(queries)
            keys = self._key_norm(keys)
        if options.rotary:
            queries = ops.rotate(queries, shape.head_width, angles[options.rotary])
            keys = ops.rotate(keys, shape.head_width, angles[options.rotary])
        scale = options.attention_scale or shape.head_width**-0.5
        return ops.attention(queries, keys, values, self._kv_layer, options.window, scale)


class FeedForward(Generic[Rows]):
    def __init__(self, build: LayerBuilder[Rows]) -> None:
        shape = build.shape
        self._norm = build.norm("mlp_norm", shape.width)
        widths = (shape.mlp_width, shape.mlp_width) if shape.gated else (shape.mlp_width,)
        self._input = build.matrix("mlp_in", widths, shape.width, shape.activation)
        self._output = OutputProjection(build, "mlp_out", shape.mlp_width, "post_mlp_norm")

    def __call__(self, x: Rows) -> Rows:
        hidden = self._input(self._norm(x))  # [rows, mlp_width]
        return self._output(hidden, residual=x)

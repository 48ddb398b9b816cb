"""The one network. Every family is this, with its own `Architecture` and weight names."""

from collections.abc import Callable, Mapping
from typing import Generic

from engine.models.architecture import Activation, Part, Rotary
from engine.models.operations import Matrix, Operations, Rows, Table
from engine.models.weights import Weights


class Parts(Generic[Rows]):
    """Hands the weights of one layer, or of no layer, to a back end."""

    def __init__(self, ops: Operations[Rows], weights: Weights, layer: int | None = None) -> None:
        self.ops, self.weights, self.layer = ops, weights, layer

    def matrix(
        self, part: Part, outputs: tuple[int, ...], inputs: int, activation: Activation | None = None
    ) -> Matrix[Rows]:
        weight, bias = self.weights.take(part, self.layer, outputs, inputs)
        return self.ops.matrix(weight, bias, activation, gated=activation is not None and len(outputs) == 2)

    def table(self, part: Part, rows: int) -> Table[Rows]:
        return self.ops.table(
            self.weights.take(part, self.layer, (rows,), self.weights.architecture.width)[0]
        )

    def norm(self, part: Part, width: int) -> Callable[[Rows], Rows]:
        weight, bias = self.weights.take(part, self.layer, (width,))
        shape = self.weights.architecture
        return self.ops.norm(weight, bias, shape.norm_epsilon, center=shape.layer_norm)


class Block(Generic[Rows]):
    def __init__(self, ops: Operations[Rows], weights: Weights, index: int) -> None:
        self.ops, self.index = ops, index
        self.shape = shape = weights.architecture
        parts, width = Parts(ops, weights, index), shape.width

        self.attention_norm = parts.norm("attention_norm", width)
        self.qkv = parts.matrix("qkv", shape.qkv_widths, width)
        self.attention_out = parts.matrix("attention_out", (width,), shape.qkv_widths[0])
        self.mlp_norm = parts.norm("mlp_norm", width)
        mlp_widths = (shape.mlp_width,) * (2 if shape.gated else 1)
        self.mlp_in = parts.matrix("mlp_in", mlp_widths, width, shape.activation)
        self.mlp_out = parts.matrix("mlp_out", (width,), shape.mlp_width)
        if shape.head_norms:
            self.query_norm = parts.norm("query_norm", shape.head_width)
            self.key_norm = parts.norm("key_norm", shape.head_width)
        if shape.post_norms:
            self.post_attention_norm = parts.norm("post_attention_norm", width)
            self.post_mlp_norm = parts.norm("post_mlp_norm", width)

    def __call__(self, x: Rows, angles: Mapping[Rotary, Rows]) -> Rows:
        attended = self.attend(self.attention_norm(x), angles)  # [rows, heads × head_width]
        if self.index == len(self.shape.layers) - 1:
            # The other rows were needed only for their keys and values.
            x, attended = self.ops.keep_sampled(x), self.ops.keep_sampled(attended)
        if self.shape.post_norms:
            x = self.ops.add(x, self.post_attention_norm(self.attention_out(attended)))
        else:
            x = self.attention_out(attended, residual=x)

        hidden = self.mlp_in(self.mlp_norm(x))  # [rows, mlp_width]
        if self.shape.post_norms:
            return self.ops.add(x, self.post_mlp_norm(self.mlp_out(hidden)))
        return self.mlp_out(hidden, residual=x)

    def attend(self, x: Rows, angles: Mapping[Rotary, Rows]) -> Rows:
        ops, shape, layer = self.ops, self.shape, self.shape.layers[self.index]
        queries, keys, values = ops.split(self.qkv(x), shape.qkv_widths)
        if shape.head_norms:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if layer.rotary:
            queries = ops.rotate(queries, shape.head_width, angles[layer.rotary])
            keys = ops.rotate(keys, shape.head_width, angles[layer.rotary])
        scale = layer.attention_scale or shape.head_width**-0.5
        return ops.attention(queries, keys, values, self.index, layer.window, scale)


class Decoder(Generic[Rows]):
    def __init__(self, ops: Operations[Rows], weights: Weights) -> None:
        self.ops = ops
        self.shape = shape = weights.architecture
        parts = Parts(ops, weights)

        self.embedding = parts.table("embedding", shape.vocab_size)
        if shape.learned_positions:
            self.positions = parts.table("positions", shape.learned_positions)
        self.blocks = [Block(ops, weights, index) for index in range(len(shape.layers))]
        self.final_norm = parts.norm("final_norm", shape.width)
        self.head = self.embedding if weights.head_is_tied() else parts.table("head", shape.vocab_size)
        self.rotaries = list(dict.fromkeys(layer.rotary for layer in shape.layers if layer.rotary))
        weights.check_all_taken()

    def __call__(self) -> Rows:
        """The logits of the back end's current step: [sampled rows, vocab_size]."""
        x = self.embedding.embed("token", self.shape.embedding_scale)  # [rows, width]
        if self.shape.learned_positions:
            x = self.ops.add(x, self.positions.embed("position"))
        angles = {rotary: self.ops.angles(rotary) for rotary in self.rotaries}
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.final_norm(x))

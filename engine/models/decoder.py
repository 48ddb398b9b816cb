"""The one network. Every family is this decoder, with its own `Architecture` and weight names."""

from collections.abc import Mapping
from typing import Generic

from engine.models.architecture import Rotary
from engine.models.layers import Attention, FeedForward, LayerBuilder, Mixer
from engine.models.operations import Operations, Rows
from engine.models.weights import Weights


class DecoderLayer(Generic[Rows]):
    def __init__(self, ops: Operations[Rows], weights: Weights, index: int) -> None:
        build = LayerBuilder(ops, weights, index)
        self._ops = ops
        self._is_last = index == len(build.shape.layers) - 1
        self._mixer: Mixer[Rows] = Attention(build, index)
        self._feed_forward = FeedForward(build)

    def __call__(self, x: Rows, angles: Mapping[Rotary, Rows]) -> Rows:
        mixed = self._mixer(x, angles)
        if self._is_last:
            # The rows that need no logits have now stored all their keys and values.
            x = self._ops.keep_sampled(x)
            mixed = self._ops.keep_sampled(mixed)
        x = self._mixer.output(mixed, residual=x)
        return self._feed_forward(x)


class Decoder(Generic[Rows]):
    def __init__(self, ops: Operations[Rows], weights: Weights) -> None:
        build = LayerBuilder(ops, weights)
        self._ops = ops
        self._shape = shape = weights.architecture
        self._embedding = build.table("embedding", shape.vocab_size)
        if shape.learned_positions:
            self._positions = build.table("positions", shape.learned_positions)
        self._layers = [DecoderLayer(ops, weights, index) for index in range(len(shape.layers))]
        self._final_norm = build.norm("final_norm", shape.width)
        self._head = self._embedding if weights.head_is_tied() else build.table("head", shape.vocab_size)
        self._rotaries = list(dict.fromkeys(layer.rotary for layer in shape.layers if layer.rotary))
        weights.check_all_taken()

    def __call__(self) -> Rows:
        """The logits of the back end's current step: [sampled rows, vocab_size]."""
        x = self._embedding.embed("token", self._shape.embedding_scale)  # [rows, width]
        if self._shape.learned_positions:
            x = self._ops.add(x, self._positions.embed("position"))
        angles = {rotary: self._ops.angles(rotary) for rotary in self._rotaries}
        for layer in self._layers:
            x = layer(x, angles)
        return self._head(self._final_norm(x))

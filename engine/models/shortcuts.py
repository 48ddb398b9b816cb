"""Ways in which a token's embedding, or an early layer's output, reaches later parts of the network."""

from typing import Generic

import torch

from engine.models.architecture import AttentionShape, Part, ValueEmbeddingShape
from engine.models.builder import LayerBuilder
from engine.models.operations import Rows, Table


class NarrowGate(Generic[Rows]):
    """A sigmoid gate that reads only the leading channels of its input."""

    def __init__(self, build: LayerBuilder[Rows], part: Part, gates: int, inputs: int) -> None:
        self._ops = build.ops
        self._widths = (inputs, build.shape.width - inputs)
        self._matrix = build.matrix(part, (gates,), inputs, "sigmoid")

    def __call__(self, x: Rows) -> Rows:
        leading, _ = self._ops.split(x, self._widths)
        return self._matrix(leading)


class Smear(Generic[Rows]):
    """Adds a gated share of the previous token's normed embedding to each token's.

    That embedding is looked up again, so a sequence needs no state beyond its tokens.
    """

    def __init__(self, build: LayerBuilder[Rows], embedding: Table[Rows]) -> None:
        self._ops = build.ops
        self._embedding = embedding
        self._gate = NarrowGate(build, "smear_gate", 1, build.shape.smear_gate_inputs)
        scale = build.values("smear_scale", 1).item()
        self._scaled_norm = build.rms_norm(torch.full((build.shape.width,), scale))

    def __call__(self, x: Rows) -> Rows:
        previous = self._scaled_norm(self._embedding.embed_previous())
        return self._ops.add(x, self._ops.gate(previous, self._gate(x)))


class ValueEmbedding(Generic[Rows]):
    """What a token's own row of a layer's table adds to its values."""

    def __init__(
        self, build: LayerBuilder[Rows], attention: AttentionShape, shape: ValueEmbeddingShape
    ) -> None:
        self._ops = build.ops
        self._scale = shape.scale
        self._table = build.table("value_embedding", build.shape.vocab_size, attention.kv_width)
        self._gate = NarrowGate(build, "value_gate", attention.kv_heads, shape.gate_inputs)

    def __call__(self, normed: Rows) -> Rows:
        """[rows, width] to [rows, kv_heads × head_width]"""
        return self._ops.gate(self._table.embed("token", self._scale), self._gate(normed))


class Shortcuts(Generic[Rows]):
    """Blends earlier states of the residual stream into it, between layers. They are kept in `saved`."""

    def __init__(self, build: LayerBuilder[Rows]) -> None:
        self._ops = build.ops
        self._shape = shape = build.shape
        if shape.blends_embedding:
            self._stream_scales = build.values("stream_scales", len(shape.layers)).tolist()
            self._embedding_scales = build.values("embedding_scales", len(shape.layers)).tolist()
        if shape.backout_layer is not None:
            self._backout_scale = build.values("backout_scale", 1).item()

    def before_layer(self, index: int, x: Rows, saved: dict[str, Rows]) -> Rows:
        if not self._shape.blends_embedding:
            return x
        if index == 0:
            saved["embedding"] = x
        stream = self._ops.scale(x, self._stream_scales[index])
        return self._ops.add(stream, self._ops.scale(saved["embedding"], self._embedding_scales[index]))

    def after_layer(self, index: int, x: Rows, saved: dict[str, Rows]) -> Rows:
        if index == self._shape.backout_layer:
            saved["backout"] = self._ops.scale(x, -self._backout_scale)
        if "backout" in saved and index == len(self._shape.layers) - 1:
            return self._ops.add(x, saved["backout"])
        return x

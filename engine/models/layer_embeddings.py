"""Per-layer embeddings: a token brings each layer a few values of its own."""

from typing import Generic

from engine.models.builder import LayerBuilder, OutputProjection
from engine.models.operations import Rows


class LayerEmbeddings(Generic[Rows]):
    def __init__(self, build: LayerBuilder[Rows]) -> None:
        shape = build.shape
        total = len(shape.layers) * shape.layer_embedding_width
        self._ops = build.ops
        # The two sources are added and divided by the root of 2, which is folded into each.
        self._table_scale = (shape.layer_embedding_width / 2) ** 0.5
        self._table = build.table("layer_embedding", shape.vocab_size, total)
        self._projection = build.matrix(
            "layer_embedding_projection", (total,), shape.width, scale=shape.width**-0.5
        )
        self._norm = build.norm("layer_embedding_norm", shape.layer_embedding_width, scale=2**-0.5)

    def __call__(self, embedded: Rows) -> Rows:
        """[rows, width] to [rows, layers × layer_embedding_width]"""
        return self._ops.add(
            self._norm(self._projection(embedded)), self._table.embed("token", self._table_scale)
        )


class LayerInput(Generic[Rows]):
    """Gates one layer's slice of those embeddings by the residual stream, and adds it there."""

    def __init__(self, build: LayerBuilder[Rows], index: int) -> None:
        width = build.shape.layer_embedding_width
        self._ops = build.ops
        self._slices = (index * width, width, (len(build.shape.layers) - index - 1) * width)
        self._gate = build.matrix("layer_input_gate", (width,), build.shape.width, build.shape.activation)
        self._output = OutputProjection(build, "layer_input_out", width, "post_layer_input_norm")

    def __call__(self, x: Rows, embeddings: Rows) -> Rows:
        _, own, _ = self._ops.split(embeddings, self._slices)
        return self._output(self._ops.gate(own, self._gate(x)), residual=x)

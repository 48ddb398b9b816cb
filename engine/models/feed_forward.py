"""The part of a layer that works on each token alone: an MLP, a mixture of experts, or both."""

from collections.abc import Callable
from typing import Generic

from torch import Tensor

from engine.models.architecture import ExpertsShape, Layer
from engine.models.builder import LayerBuilder, OutputProjection
from engine.models.operations import Matrix, Rows


def feed_forward(build: LayerBuilder[Rows], layer: Layer) -> Callable[[Rows], Rows]:
    """It takes the residual stream, and returns it with its own result added."""
    if not layer.experts:
        return Mlp(build, layer.mlp_width)
    if layer.experts.is_own_branch:
        return ExpertsBesideMlp(build, layer.experts, layer.mlp_width)
    return MixtureOfExperts(build, layer.experts, layer.mlp_width)


def mlp_input(build: LayerBuilder[Rows], width: int) -> Matrix[Rows]:
    widths = (width, width) if build.shape.gated else (width,)
    return build.matrix("mlp_in", widths, build.shape.width, build.shape.activation)


def experts(
    build: LayerBuilder[Rows], shape: ExpertsShape, scales: Tensor | None = None
) -> Callable[[Rows, Rows], Rows]:
    """`scales` multiply each expert's output."""
    width = build.shape.width
    inputs = build.weights.take_experts("experts_in", build.layer, shape.count, (shape.width,) * 2, width)
    outputs = build.weights.take_experts("experts_out", build.layer, shape.count, (width,), shape.width)
    if scales is not None:
        outputs = (weight.scaled(scale) for weight, scale in zip(outputs, scales.tolist(), strict=True))
    return build.ops.experts(shape, inputs, outputs, build.shape.activation)


class Mlp(Generic[Rows]):
    def __init__(self, build: LayerBuilder[Rows], width: int) -> None:
        self._norm = build.input_norm("mlp_norm")
        self._input = mlp_input(build, width)
        self._output = OutputProjection(build, "mlp_out", width, "post_mlp_norm")

    def __call__(self, x: Rows) -> Rows:
        hidden = self._input(self._norm(x))  # [rows, mlp_width]
        return self._output(hidden, residual=x)


class MixtureOfExperts(Generic[Rows]):
    """Routed experts, and perhaps a shared one that every token uses, behind a gate."""

    def __init__(self, build: LayerBuilder[Rows], shape: ExpertsShape, shared_width: int) -> None:
        width = build.shape.width
        self._ops = build.ops
        self._norm = build.input_norm("mlp_norm")
        self._router = build.matrix("router", (shape.count,), width)
        self._experts = experts(build, shape)
        self._has_shared = shared_width > 0
        if self._has_shared:
            self._shared_gate = build.matrix("shared_expert_gate", (1,), width)
            self._shared_input = mlp_input(build, shared_width)
            self._shared_output = build.matrix("mlp_out", (width,), shared_width)

    def __call__(self, x: Rows) -> Rows:
        normed = self._norm(x)
        x = self._ops.add(x, self._experts(normed, self._router(normed)))
        if not self._has_shared:
            return x
        hidden = self._ops.gate(self._shared_input(normed), self._shared_gate(normed), "sigmoid")
        return self._shared_output(hidden, residual=x)


class ExpertsBesideMlp(Generic[Rows]):
    """Two branches, each between norms of its own. Their sum is normed again."""

    def __init__(self, build: LayerBuilder[Rows], shape: ExpertsShape, mlp_width: int) -> None:
        width = build.shape.width
        self._ops = build.ops
        self._dense_norm = build.norm("mlp_norm", width)
        self._dense_input = mlp_input(build, mlp_width)
        self._dense_output = build.matrix("mlp_out", (width,), mlp_width)
        self._post_dense_norm = build.norm("post_dense_norm", width)

        self._router_norm = build.rms_norm(build.values("router_scale", width) * width**-0.5)
        self._router = build.matrix("router", (shape.count,), width)
        self._experts_norm = build.norm("experts_norm", width)
        self._experts = experts(build, shape, build.values("expert_scale", shape.count))
        self._post_experts_norm = build.norm("post_experts_norm", width)
        self._post_norm = build.norm("post_mlp_norm", width)

    def __call__(self, x: Rows) -> Rows:
        dense = self._dense_output(self._dense_input(self._dense_norm(x)))
        sparse = self._experts(self._experts_norm(x), self._router(self._router_norm(x)))
        both = self._ops.add(self._post_dense_norm(dense), self._post_experts_norm(sparse))
        return self._ops.add(x, self._post_norm(both))

"""The operations on a CUDA card. Those with no kernel here run as the torch back end's do.

Dense products are cuBLAS's.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from engine.backends.cuda.graphs import GraphStep
from engine.backends.cuda.kernels.attention import Tiling, attend
from engine.backends.cuda.kernels.experts import Routing, expert_products
from engine.backends.cuda.kernels.paging import BlockTables
from engine.backends.cuda.kernels.rows import activate, norm
from engine.backends.cuda.kernels.store import store
from engine.backends.cuda.step import PagedStep
from engine.backends.torch.matrix import TorchMatrix
from engine.backends.torch.operations import TorchOps, choose_experts, sum_experts
from engine.backends.torch.step import StepLayout
from engine.models.architecture import Activation, ExpertsShape
from engine.models.stored_tensor import LazyMatrix, Weight


@dataclass(frozen=True)
class CudaMatrix(TorchMatrix):
    def __call__(self, x: Tensor, /, residual: Tensor | None = None) -> Tensor:
        if residual is not None and self.bias is None and not self.activation and not self.deltas:
            # cuBLAS adds to the residual as it writes its result, which saves a launch.
            return residual.addmm_(x, self.weight.T)
        y = self.project(x)
        if self.activation:
            y = activate(y, self.activation, self.gated)
        return y if residual is None else y.add_(residual)


class CudaOps(TorchOps):
    step: PagedStep
    matrix_type = CudaMatrix

    def begin(self, step: StepLayout) -> None:
        super().begin(step)
        if isinstance(step, GraphStep):
            self._waves = lambda: [step.wave]

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, center: bool
    ) -> Callable[[Tensor], Tensor]:
        shift = None if bias is None else self.place(bias)
        return partial(norm, weight=self.place(weight), bias=shift, epsilon=epsilon, center=center)

    def experts(
        self, shape: ExpertsShape, inputs: Iterable[Weight], outputs: Iterable[Weight], activation: Activation
    ) -> Callable[[Tensor, Tensor], Tensor]:
        gated_inputs, projections = self._stack(inputs), self._stack(outputs)

        def mix(x: Tensor, router_logits: Tensor) -> Tensor:
            weights, chosen = choose_experts(router_logits, shape)
            routing = Routing.of(chosen, shape.count)
            hidden = activate(expert_products(x, gated_inputs, routing, shape.active), activation, gated=True)
            return sum_experts(expert_products(hidden, projections, routing, picks_per_row=1), weights)

        return mix

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        store(self.cache.kv(layer), self.step.positions, self._block_tables(layer), keys, values)

    def rotate_and_store(
        self, queries: Tensor, keys: Tensor, values: Tensor, head_width: int, angles: Tensor, layer: int
    ) -> Tensor:
        kv, tables = self.cache.kv(layer), self._block_tables(layer)
        rotated = store(kv, self.step.positions, tables, keys, values, queries, angles)
        assert rotated is not None
        return rotated

    def attention(self, queries: Tensor, layer: int, scale: float, soft_cap: float | None = None) -> Tensor:
        kv, window = self.cache.kv(layer), self.cache.layout.places[layer].layer.window
        tiles = self.step.tiles(Tiling.of(kv, queries).prefill_rows)
        tables = self._block_tables(layer)
        return attend(kv, self.step.positions, tables, tiles, queries, scale, window, soft_cap)

    def _block_tables(self, layer: int) -> BlockTables:
        return self.step.block_tables(is_sliding=self.cache.layout.places[layer].kind == "window")

    def _stack(self, weights: Iterable[Weight]) -> Tensor:
        return torch.stack([self.place(LazyMatrix.of(weight).read()) for weight in weights])

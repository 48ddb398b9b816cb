"""Runs a network in eager torch, with one forward pass a step for all sequences."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from engine.backends.kv_layout import KVLayout
from engine.backends.runner import Runner, SampleParams
from engine.backends.torch.cache import PagedCache
from engine.backends.torch.operations import TorchOps
from engine.backends.torch.primitives import TorchPrimitives
from engine.backends.torch.sampling import sample
from engine.backends.torch.step import StepLayout
from engine.cache.stores import CacheStores, Kind
from engine.models.networks import built_in_network
from engine.models.traced.graph import Graph
from engine.models.traced.network import TracedNetwork
from engine.models.weights import Weights
from engine.sequence import Span

MAX_PREFILL_TOKENS_ON_CPU = 512
MAX_PREFILL_TOKENS_ON_GPU = 2048


class TorchRunner(Runner):
    def __init__(
        self, network: Weights | Graph, device: torch.device, dtype: torch.dtype, max_batch: int
    ) -> None:
        max_prefill = MAX_PREFILL_TOKENS_ON_CPU if device.type == "cpu" else MAX_PREFILL_TOKENS_ON_GPU
        self.max_rows = max_prefill + max_batch
        self.is_encoder = isinstance(network, Weights) and network.architecture.is_encoder
        kv_layers = network.kv_layers if isinstance(network, Graph) else network.architecture.kv_layers
        self._cache = PagedCache(KVLayout(kv_layers), device, dtype)
        self._ops = TorchOps(self._cache)
        self._network = build_network(self._ops, network)
        self.cache_costs = self._cache.costs()

    def allocate_cache(self, sizes: Mapping[Kind, int]) -> CacheStores:
        return self._cache.reserve(sizes)

    @torch.inference_mode()
    def forward(self, spans: list[Span]) -> Tensor:
        self._cache.prepare(spans)
        self._ops.begin(StepLayout(spans, self._cache.device, self._cache.dtype))
        return self._network().float()

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
        return sample(logits, rows, params)


def build_network(ops: TorchOps, network: Weights | Graph) -> Callable[[], Tensor]:
    if isinstance(network, Graph):
        return TracedNetwork(ops, TorchPrimitives(ops), network)
    return built_in_network(ops, network)

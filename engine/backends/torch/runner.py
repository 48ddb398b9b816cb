"""Runs the decoder in eager torch, with one forward pass a step for all sequences."""

from collections.abc import Mapping

import torch
from torch import Tensor

from engine.backends.kv_layout import KVLayout
from engine.backends.runner import Runner, SampleParams
from engine.backends.torch.cache import PagedCache
from engine.backends.torch.operations import TorchOps
from engine.backends.torch.sampling import sample
from engine.cache.stores import CacheStores, Kind
from engine.models.decoder import Decoder
from engine.models.weights import Weights
from engine.sequence import Span

MAX_PREFILL_TOKENS_ON_CPU = 512
MAX_PREFILL_TOKENS_ON_GPU = 2048


class TorchRunner(Runner):
    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype, max_batch: int) -> None:
        max_prefill = MAX_PREFILL_TOKENS_ON_CPU if device.type == "cpu" else MAX_PREFILL_TOKENS_ON_GPU
        self.max_rows = max_prefill + max_batch
        self._cache = PagedCache(KVLayout(weights.architecture.kv_layers), device, dtype)
        self._ops = TorchOps(self._cache)
        self._decoder = Decoder(self._ops, weights)
        self.cache_costs = self._cache.costs()

    def allocate_cache(self, sizes: Mapping[Kind, int]) -> CacheStores:
        return self._cache.reserve(sizes)

    @torch.inference_mode()
    def forward(self, spans: list[Span]) -> Tensor:
        self._ops.begin(spans)
        return self._decoder().float()

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> list[int]:
        return sample(logits, rows, params)

"""Runs the decoder in eager torch, with one forward pass a step for all sequences."""

import torch
from torch import Tensor

from engine.backends.runner import Runner, SampleParams
from engine.backends.torch.attention import StepLayout
from engine.backends.torch.cache import PagedCache
from engine.backends.torch.operations import TorchOps
from engine.backends.torch.sampling import sample
from engine.cache.blocks import BlockStore
from engine.models.decoder import Decoder
from engine.models.weights import Weights
from engine.sequence import Span

MAX_PREFILL_TOKENS_ON_CPU = 512
MAX_PREFILL_TOKENS_ON_GPU = 2048


class TorchRunner(Runner):
    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype, max_batch: int) -> None:
        max_prefill = MAX_PREFILL_TOKENS_ON_CPU if device.type == "cpu" else MAX_PREFILL_TOKENS_ON_GPU
        self.max_rows = max_prefill + max_batch
        self._cache = PagedCache(weights.architecture.kv_shape, device, dtype)
        self.block_bytes = self._cache.block_bytes
        self._ops = TorchOps(self._cache)
        self._decoder = Decoder(self._ops, weights)

    def allocate_cache(self, blocks: int) -> BlockStore:
        self._cache.max_blocks = blocks
        return self._cache

    @torch.inference_mode()
    def forward(self, spans: list[Span]) -> Tensor:
        self._cache.prepare([max(span.blocks) for span in spans])
        self._ops.step = StepLayout(spans, self._cache.device, self._cache.dtype)
        return self._decoder().float()

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> list[int]:
        return sample(logits, rows, params)

"""Runs the decoder in torch: one forward pass a step, for all sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.backends.runner import Draw, Runner, Span
from engine.backends.torch import sampling as torch_draw
from engine.backends.torch.attention import PagedCache, StepLayout
from engine.backends.torch.operations import TorchOps
from engine.models.decoder import Decoder
from engine.models.weights import Weights


class TorchRunner(Runner):
    def __init__(self, weights: Weights, device: torch.device, dtype: torch.dtype, max_batch: int) -> None:
        self.max_rows = (512 if device.type == "cpu" else 2048) + max_batch
        self._cache = PagedCache(weights.architecture, device, dtype)
        self.block_bytes = self._cache.block_bytes
        self._ops = TorchOps(self._cache)
        self._decoder = Decoder(self._ops, weights)

    def reserve(self, blocks: int) -> None:
        self._cache.max_blocks = blocks

    def read_block(self, block: int) -> bytes:
        with torch.inference_mode():
            return self._cache.read(block).cpu().view(torch.uint8).numpy().tobytes()

    def write_block(self, block: int, content: memoryview) -> None:
        with torch.inference_mode():
            self._cache.write(
                block, torch.frombuffer(content, dtype=self._cache.dtype).to(self._cache.device)
            )

    def prepare_blocks(self, blocks: Sequence[int]) -> None:
        with torch.inference_mode():
            self._cache.grow_to(1 + max(blocks))

    def forward(self, spans: Sequence[Span]) -> Tensor:
        self.prepare_blocks([max(span.blocks) for span in spans])
        with torch.inference_mode():
            self._ops.step = StepLayout(spans, self._cache.device, self._cache.dtype)
            return self._decoder().float()

    def draw(self, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return torch_draw.draw(logits, rows, draws)

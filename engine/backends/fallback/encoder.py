"""Runs a transformers embedder or cross-encoder, one input at a time so that nothing is padded."""

from typing import Any

import torch
from torch import Tensor

from engine.backends.runner import Runner, SampleParams
from engine.backends.torch.sampling import sample
from engine.batch import Batch
from engine.sequence import Span

MAX_PREFILL_TOKENS = 512


class EncoderRunner(Runner):
    is_encoder = True

    def __init__(self, model: Any, is_classifier: bool) -> None:
        self.max_rows = MAX_PREFILL_TOKENS
        self._model = model
        self._is_classifier = is_classifier

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        return torch.cat([self._run(span) for span in batch]).float()

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
        return sample(logits, rows, params)

    def _run(self, span: Span) -> Tensor:
        ids = torch.tensor([span.tokens], device=self._model.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if second_segment := span.sequence.second_segment:
            inputs["token_type_ids"] = (torch.arange(span.end, device=ids.device) >= second_segment).long()[
                None
            ]
        output = self._model(**inputs)
        # A classifier has pooled its input already, so every row gets its one logit.
        rows: Tensor = output.logits.expand(span.end, 1) if self._is_classifier else output[0][0]
        return rows

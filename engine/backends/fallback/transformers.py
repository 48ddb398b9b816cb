"""Runs a transformers model, each sequence with a cache of that library's own."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.backends.runner import BLOCK_TOKENS, Draw, History, Runner, Span
from engine.backends.torch import sampling as torch_draw

PROMPT_ROWS = 256
CACHE_NAMES = ("cache", "cache_params", "state", "past_key_values")  # by release and by architecture


@dataclass
class Progress:
    cache: Any = None
    tokens: int = 0


class TransformersRunner(Runner):
    shares_blocks = False  # they only account for the caches' memory

    def __init__(self, model: Any, max_batch: int) -> None:
        self._model, self.device = model, model.device
        self.max_rows = PROMPT_ROWS + max_batch
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = (
            getattr(config, "hidden_size", 1)
            * (getattr(config, "num_key_value_heads", None) or heads)
            // heads
        )
        self.block_bytes = (
            BLOCK_TOKENS * getattr(config, "num_hidden_layers", 1) * 2 * width * model.dtype.itemsize
        )
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), "past_key_values")
        self._trims_logits = "logits_to_keep" in parameters
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        self._recurrent = (
            bool(kinds) or not hasattr(config, "num_attention_heads") or getattr(model, "_is_stateful", False)
        )
        self._progress: dict[History, Progress] = {}

    def forward(self, spans: Sequence[Span]) -> Tensor:
        # Every running sequence is in every step, so the others are over.
        self._progress = {span.history: self._resumed(span) for span in spans}
        with torch.inference_mode():
            rows = [self._advance(span, self._progress[span.history]) for span in spans]
            return torch.cat([each for each in rows if len(each)] or rows)

    def draw(self, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return torch_draw.draw(logits, rows, draws)

    def _resumed(self, span: Span) -> Progress:
        progress = self._progress.get(span.history)
        return progress if progress and 0 < progress.tokens <= span.start else Progress()

    def _advance(self, span: Span, progress: Progress) -> Tensor:
        end = span.start + len(span.tokens)
        if not self._recurrent:
            return self._run(span.history, end, span.sampled, progress)
        # A recurrent state takes a whole prompt, and after that only a token at a time.
        if not span.sampled:
            return torch.empty(0)
        if progress.cache is None:
            return self._run(span.history, end, span.sampled, progress)
        return torch.cat([self._run(span.history, at + 1, 1, progress) for at in range(span.start, end)])

    def _run(self, history: History, end: int, sampled: int, progress: Progress) -> Tensor:
        ids = torch.tensor([history.tokens[progress.tokens : end]], device=self.device)
        options = {self._cache_name: progress.cache} | (
            {"logits_to_keep": sampled or 1} if self._trims_logits else {}
        )
        output = self._model(input_ids=ids, use_cache=True, **options)
        progress.cache = output.get(self._cache_name)
        progress.tokens = 0 if progress.cache is None else end
        logits: Tensor = output.logits[0]
        return logits[len(logits) - sampled :].float()

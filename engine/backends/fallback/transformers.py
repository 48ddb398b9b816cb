"""Runs a transformers model one sequence at a time, each with a cache of that library's own."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.backends.runner import Runner, SampleParams, SerialPasses
from engine.backends.torch.sampling import sample
from engine.batch import Batch
from engine.cache.stores import CacheCosts
from engine.sequence import BLOCK_TOKENS, Sequence, Span

MAX_PREFILL_TOKENS = 256
# The name of `forward`'s cache argument differs by release and by architecture.
CACHE_NAMES = ("cache", "cache_params", "state", "past_key_values")


@dataclass
class SequenceCache:
    cache: Any = None
    tokens: int = 0  # how many the cache holds


class TransformersRunner(Runner):
    def __init__(self, model: Any, max_batch: int) -> None:
        self.max_rows = MAX_PREFILL_TOKENS + max_batch
        self.cache_costs = CacheCosts({"full": BLOCK_TOKENS * kv_bytes_per_token(model)})
        self._model = model
        self._is_recurrent = is_recurrent(model)
        max_sampled = 1 if self._is_recurrent else MAX_PREFILL_TOKENS
        self.serial = SerialPasses(max_sampled, has_free_prefill=self._is_recurrent)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in parameters), "past_key_values")
        self._trims_logits = "logits_to_keep" in parameters
        self._caches: dict[Sequence, SequenceCache] = {}

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        logits = [rows for span in batch for rows in self._run_span(span)]
        return torch.cat(logits) if logits else torch.empty(0, 0)

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
        return sample(logits, rows, params)

    def release(self, sequence: Sequence) -> None:
        self._caches.pop(sequence, None)

    def _run_span(self, span: Span) -> list[Tensor]:
        state = self._caches.get(span.sequence)
        # A cache that is ahead of the span is left from a step that failed, and cannot be rewound.
        if state is None or not 0 < state.tokens <= span.start:
            state = self._caches[span.sequence] = SequenceCache()
        if self._is_recurrent:
            # A recurrent model takes its prompt in one call, and after that only a token at a time.
            if not span.num_sampled:
                return []
            if state.cache is not None:
                return [
                    self._run(span.sequence, state, end, 1) for end in range(span.start + 1, span.end + 1)
                ]
        return [self._run(span.sequence, state, span.end, span.num_sampled)]

    def _run(self, sequence: Sequence, state: SequenceCache, end: int, sampled: int) -> Tensor:
        """Bring the cache up to `end`. Returns the logits of the last `sampled` positions."""
        ids = torch.tensor([sequence.tokens[state.tokens : end]], device=self._model.device)
        options = {self._cache_name: state.cache}
        if self._trims_logits:
            options["logits_to_keep"] = sampled or 1  # to transformers, 0 means all
        output = self._model(input_ids=ids, use_cache=True, **options)
        state.cache = output.get(self._cache_name)
        state.tokens = 0 if state.cache is None else end
        logits: Tensor = output.logits[0]
        return logits[len(logits) - sampled :].float()


def kv_bytes_per_token(model: Any) -> int:
    """An estimate, by which the scheduler keeps these caches within --cache-mb."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    kv_width = getattr(config, "hidden_size", 1) * kv_heads // heads
    return int(getattr(config, "num_hidden_layers", 1) * 2 * kv_width * model.dtype.itemsize)


def is_recurrent(model: Any) -> bool:
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    has_other_mixers = bool(layer_types - {"full_attention", "sliding_attention"})
    has_attention = hasattr(config, "num_attention_heads")
    return has_other_mixers or not has_attention or getattr(model, "_is_stateful", False)

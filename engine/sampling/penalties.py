"""Changes to a row of logits that depend on the request and on what it has generated."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from engine.request import Sampling

# Far below any real logit, yet finite, so that a token survives even when all are banned.
BAN = -1e6


def as_tensors(shifts: Mapping[int, float], logits: Tensor) -> tuple[Tensor, Tensor]:
    """Through numpy, which reads Python's numbers several times as fast."""
    ids, values = numpy.fromiter(shifts, numpy.int64), numpy.fromiter(shifts.values(), numpy.float32)
    return torch.from_numpy(ids).to(logits.device), torch.from_numpy(values).to(logits)


class Penalties:
    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling = sampling
        self._prompt_length = prompt_length
        self._seen = prompt_length  # tokens before this one are counted
        self._counts: Counter[int] = Counter()
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._bias: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def needed(sampling: Sampling) -> bool:
        return bool(
            sampling.logit_bias
            or sampling.frequency_penalty
            or sampling.presence_penalty
            or sampling.no_repeat_ngram_size
            or sampling.repetition_penalty != 1
        )

    def apply(self, logits: Tensor, tokens: Sequence[int]) -> None:
        """Change one row in place. `tokens` is the prompt and the reply so far."""
        sampling = self._sampling
        self._catch_up(tokens)
        if sampling.repetition_penalty != 1 and (repeated := self._repeated(tokens)):
            ids = torch.tensor(list(repeated), device=logits.device)
            scores, penalty = logits[ids], sampling.repetition_penalty
            logits[ids] = torch.where(scores > 0, scores / penalty, scores * penalty)

        if sampling.logit_bias:
            # Made once, since it may name the whole vocabulary.
            self._bias = self._bias or as_tensors(sampling.logit_bias, logits)
            logits.index_add_(0, *self._bias)

        shifts = defaultdict[int, float](float)
        if sampling.frequency_penalty or sampling.presence_penalty:
            for token, count in self._counts.items():
                shifts[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
        for token in self._followers.get(self._ngram_start(tokens, len(tokens)), ()):
            shifts[token] = BAN
        if shifts:
            logits.index_add_(0, *as_tensors(shifts, logits))

    def _catch_up(self, tokens: Sequence[int]) -> None:
        size = self._sampling.no_repeat_ngram_size
        for at in range(self._seen, len(tokens)):
            self._counts[tokens[at]] += 1
            if size and at - self._prompt_length >= size - 1:
                self._followers[self._ngram_start(tokens, at)].add(tokens[at])
        self._seen = len(tokens)

    def _ngram_start(self, tokens: Sequence[int], end: int) -> tuple[int, ...]:
        return tuple(tokens[max(end - self._sampling.no_repeat_ngram_size + 1, self._prompt_length) : end])

    def _repeated(self, tokens: Sequence[int]) -> Collection[int]:
        last = self._sampling.repeat_last_n
        if last is None:
            return self._counts
        return set(tokens if last < 0 else tokens[max(len(tokens) - last, 0) :])

"""Works out, on the host, which tokens a choice's penalties touch and by how much."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from engine.request import Sampling

# Far below any real logit, yet finite, so that a token survives even when all are banned.
BAN = -1e6


class TokenValues(NamedTuple):
    """A value for each of some distinct tokens."""

    tokens: NDArray[numpy.int64]
    values: NDArray[numpy.float32]

    @staticmethod
    def of(values: Mapping[int, float]) -> "TokenValues | None":
        if not values:
            return None
        return TokenValues(
            numpy.fromiter(values, numpy.int64), numpy.fromiter(values.values(), numpy.float32)
        )


class Penalties:
    """Its methods take `tokens`, which is the prompt and the reply so far."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling = sampling
        self._prompt_length = prompt_length
        self._counts: Counter[int] = Counter()  # in the reply
        # For each run of n - 1 tokens in the reply, the tokens that have followed it.
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)

    @staticmethod
    def of(sampling: Sampling, prompt_length: int) -> "Penalties | None":
        is_needed = (
            sampling.frequency_penalty
            or sampling.presence_penalty
            or sampling.no_repeat_ngram_size
            or sampling.repetition_penalty != 1
        )
        return Penalties(sampling, prompt_length) if is_needed else None

    def count_last(self, tokens: Sequence[int]) -> None:
        """Call this once for each token that is added to the reply."""
        last = len(tokens) - 1
        self._counts[tokens[last]] += 1
        ngram_size = self._sampling.no_repeat_ngram_size
        if ngram_size and len(tokens) - self._prompt_length >= ngram_size:
            self._followers[self._ngram_prefix(tokens, last)].add(tokens[last])

    def repetition_penalties(self, tokens: Sequence[int]) -> TokenValues | None:
        penalty = self._sampling.repetition_penalty
        if penalty == 1:
            return None
        return TokenValues.of(dict.fromkeys(self._repeated(tokens), penalty))

    def shifts(self, tokens: Sequence[int]) -> TokenValues | None:
        """What to add to the logits."""
        frequency, presence = self._sampling.frequency_penalty, self._sampling.presence_penalty
        shifts = {}
        if frequency or presence:
            shifts = {token: -(count * frequency + presence) for token, count in self._counts.items()}
        if self._followers:
            for token in self._followers.get(self._ngram_prefix(tokens, len(tokens)), ()):
                shifts[token] = BAN
        return TokenValues.of(shifts)

    def _ngram_prefix(self, tokens: Sequence[int], end: int) -> tuple[int, ...]:
        start = max(end - self._sampling.no_repeat_ngram_size + 1, self._prompt_length)
        return tuple(tokens[start:end])

    def _repeated(self, tokens: Sequence[int]) -> Collection[int]:
        last_n = self._sampling.repeat_last_n
        if last_n is None:
            return self._counts
        if last_n < 0:
            return tokens
        return tokens[max(len(tokens) - last_n, 0) :]

"""A sample of text that a model writes itself, to calibrate w8a8 and to check it against int8.

It is made on the native path with fixed seeds, so it has the same bits whatever the number of threads.
"""

import random

import torch
from torch import Tensor

from engine.backends.runner import Runner, SampleParams
from engine.batch import Batch
from engine.sequence import EMPTY_STATE, Sequence, Span, blocks_for

# Many short texts take fewer passes over the weights than one long one. Each has a first position, whose
# huge activations calibration must see.
TEXTS = 16
TEXT_TOKENS = 16
# Logits are compared at the end of each chunk of this many tokens.
CHUNK_TOKENS = 4
# Of w8a8 from int8. Each strays about as far from float32, so about half of this is w8a8's own.
MAX_DIVERGENCE = 0.01


class Sample:
    def __init__(self, runner: Runner, vocab_size: int, window: int) -> None:
        self._vocab_size = vocab_size
        self._length = min(TEXT_TOKENS, window)
        self._chunk = min(CHUNK_TOKENS, self._length)
        dice = random.Random(0)
        self._texts = [Sequence([dice.randrange(vocab_size)]) for _ in range(TEXTS)]
        self._logprobs: list[Tensor] = []
        self._allocate(runner)
        for position in range(self._length):
            logits = self._forward(runner, position, position + 1)
            if (position + 1) % self._chunk == 0:
                self._logprobs.append(logits.log_softmax(dim=1))
            params = [SampleParams(1.0, 0, 1.0, 0.0, dice.random()) for _ in self._texts]
            # A faulty model is reported by the requests that meet the fault.
            tokens = runner.sample(logits.nan_to_num(0, 0), list(range(TEXTS)), params).tolist()
            for text, token in zip(self._texts, tokens, strict=True):
                text.tokens.append(token)

    def objection_to(self, runner: Runner) -> str | None:
        divergence = self._divergence(runner)
        return None if divergence <= MAX_DIVERGENCE else f"a KL divergence of {divergence:.2g}"

    def _divergence(self, runner: Runner) -> float:
        """The mean KL divergence of another runner from the one that wrote the sample."""
        self._allocate(runner)
        total = 0.0
        for index, expected in enumerate(self._logprobs):
            start = index * self._chunk
            actual = self._forward(runner, start, start + self._chunk).log_softmax(dim=1)
            total += torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual)).sum().item()
        return total / (len(self._logprobs) * TEXTS)

    def _allocate(self, runner: Runner) -> None:
        kinds = runner.cache_costs.block_bytes
        runner.allocate_cache(
            {kind: TEXTS * (1 if kind == "state" else blocks_for(self._length)) for kind in kinds}
        )

    def _forward(self, runner: Runner, start: int, end: int) -> Tensor:
        spans, count = [], blocks_for(self._length)
        for index, text in enumerate(self._texts):
            blocks = list(range(index * count, (index + 1) * count))
            states = [index if start else EMPTY_STATE] + [index] * (end - start)
            spans.append(Span(text.tokens[start:end], start, blocks, 1, text, blocks, states))
        return runner.forward(Batch(spans))[:, : self._vocab_size]

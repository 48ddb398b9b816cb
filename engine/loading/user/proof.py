"""Compares a runner's logits with those of a user's class, through prefill and decode."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.backends.runner import Runner
from engine.batch import Batch
from engine.sequence import Sequence, Span, blocks_for

# The class reads this many tokens at most, since that takes seconds on a small CPU.
LONGEST_PROOF = 2048
SHORT_LENGTHS = (1, 2, 3, 19, 20, 21, 40)
# In float32 a logit may be off by this share of the logits' spread, plus this share of their size.
SPREAD_TOLERANCE = 2e-4
SIZE_TOLERANCE = 2e-5
# The tolerance is this many times wider for a class that computes in 16 bits.
ROUNDING_LOOSENESS = 500
# int8 costs the built-in families about 0.005. Ten times that means that a class does not suit it.
MAX_DIVERGENCE = 0.05


class Proof:
    def __init__(
        self, predict: Callable[[list[int]], Tensor], vocab_size: int, context: int, class_rounds: bool
    ) -> None:
        """`predict` gives the class's logits for the token after these."""
        self._looseness = ROUNDING_LOOSENESS if class_rounds else 1
        self.vocab_size = vocab_size
        self.longest = min(context, LONGEST_PROOF)
        lengths = {*SHORT_LENGTHS, self.longest // 3, self.longest}
        self._lengths = sorted(length for length in lengths if 0 < length <= self.longest)
        generator = torch.Generator().manual_seed(0)
        self._tokens: list[int] = torch.randint(vocab_size, (self.longest,), generator=generator).tolist()
        self._expected = torch.stack([predict(self._tokens[:length]).cpu() for length in self._lengths])

    def mismatch(self, runner: Runner) -> str | None:
        """Where a float32 runner computes another function, if it does."""
        logits = self._logits(runner)
        for length, expected, actual in zip(self._lengths, self._expected, logits, strict=True):
            allowed = expected.isfinite()  # a class may ban tokens with -inf
            if not allowed.any() or not allowed.equal(actual.isfinite()):
                return f"the logits are not finite at a length of {length}"
            expected, actual = expected[allowed], actual[allowed]
            error = (actual - expected).abs().max()
            tolerance = SPREAD_TOLERANCE * expected.std() + SIZE_TOLERANCE * expected.abs().max()
            if error > tolerance * self._looseness:
                return f"the logits differ by {error:.2g} at a length of {length}"
        return None

    def is_close(self, runner: Runner) -> bool:
        """Whether a runner at a lower precision stays near, by the mean KL divergence."""
        expected, actual = self._expected.log_softmax(dim=1), self._logits(runner).log_softmax(dim=1)
        terms = torch.where(expected.isfinite(), expected.exp() * (expected - actual), 0)
        return bool(terms.sum(dim=1).mean() <= MAX_DIVERGENCE)

    def _logits(self, runner: Runner) -> Tensor:
        """A length that follows the one before is a decode step. So is the longest."""
        blocks = list(range(blocks_for(self.longest)))
        runner.allocate_cache(dict.fromkeys(runner.cache_costs.block_bytes, len(blocks)))
        sequence = Sequence(self._tokens)
        chunk_ends = {*self._lengths, self.longest - 1, *range(0, self.longest, runner.max_rows)} - {0}
        logits, start = [], 0
        for end in sorted(chunk_ends):
            sampled = int(end in self._lengths)
            span = Span(self._tokens[start:end], start, blocks, sampled, sequence, blocks, [])
            logits.append(runner.forward(Batch([span])).to("cpu", copy=True))
            start = end
        return torch.cat(logits)

"""Logprobs, which are the model's own: they are taken before any edit to the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.request import Logprob

# JSON has no -inf.
LOGPROB_FLOOR = -9999.0
# A prompt's rows are scored this many at a time, so that their tables stay small.
SCORED_AT_ONCE = 16


class LogprobTable:
    """The distributions of some rows of logits."""

    def __init__(self, logits: Tensor, vocab_size: int) -> None:
        """The softmax covers the padding beyond `vocab_size` too, as it did in training."""
        logprobs = logits.log_softmax(dim=1)[:, :vocab_size]
        self._table = logprobs.nan_to_num_(LOGPROB_FLOOR).clamp_(min=LOGPROB_FLOOR)  # [rows, vocab_size]

    def look_up(self, tokens: Sequence[int], top: int) -> list[Logprob]:
        """For each row, the logprob of its token and of the `top` likeliest."""
        index = torch.tensor(tokens, device=self._table.device)
        values = self._table.gather(1, index[:, None])[:, 0].tolist()
        best = self._table.topk(min(top, self._table.shape[1]))
        alternatives = map(zip, best.indices.tolist(), best.values.tolist())
        return [
            Logprob(token, value, list(others))
            for token, value, others in zip(tokens, values, alternatives, strict=True)
        ]


def score(logits: Tensor, tokens: Sequence[int], vocab_size: int, top: int) -> list[Logprob]:
    """The logprob of each of a prompt's tokens, given the row of logits that predicts it."""
    logprobs: list[Logprob] = []
    for start in range(0, len(tokens), SCORED_AT_ONCE):
        rows = slice(start, start + SCORED_AT_ONCE)
        logprobs += LogprobTable(logits[rows], vocab_size).look_up(tokens[rows], top)
    return logprobs

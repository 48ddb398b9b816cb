"""Logprobs, which are the model's own: they are taken before any edit to the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.transfer import Download, upload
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

    def look_up(self, tokens: Tensor, top: int) -> "PendingLogprobs":
        """For each row, the logprob of its token and of the `top` likeliest."""
        values = self._table.gather(1, tokens[:, None])[:, 0]
        best = self._table.topk(min(top, self._table.shape[1]))
        return PendingLogprobs(Download(tokens, values, best.indices, best.values))


class PendingLogprobs(NamedTuple):
    download: Download

    def wait(self) -> list[Logprob]:
        return [
            Logprob(token, value, list(zip(top_tokens, top_values, strict=True)))
            for token, value, top_tokens, top_values in zip(*self.download.wait(), strict=True)
        ]


def score(logits: Tensor, tokens: Sequence[int], vocab_size: int, top: int) -> list[Logprob]:
    """The logprob of each of a prompt's tokens, given the row of logits that predicts it."""
    own_tokens = upload(tokens, logits.device, torch.long)
    pieces = [slice(start, start + SCORED_AT_ONCE) for start in range(0, len(tokens), SCORED_AT_ONCE)]
    pending = [LogprobTable(logits[rows], vocab_size).look_up(own_tokens[rows], top) for rows in pieces]
    return [logprob for each in pending for logprob in each.wait()]

"""Decides whether a step should verify draft tokens, and asks the proposers for them."""

import logging
from collections.abc import Sequence
from typing import Protocol

from engine.backends.runner import Runner
from engine.core.choice import Choice
from engine.core.spec_decode.ngram import NgramProposer

log = logging.getLogger("rushlight.engine")

# Beside a draft model, an n-gram draft is used only if it is this likely to be accepted.
SURE_ENOUGH = 0.6
# A step with drafts does not overlap the next. This estimates the time that is lost, as a share of a step.
OVERLAP_COST = 0.3


class Proposer(Protocol):
    can_always_draft: bool  # unlike a lookup, which needs a match

    def propose(self, choices: Sequence[Choice], limit: int, min_acceptance: float) -> list[list[int]]:
        """Equally long drafts of up to `limit` tokens, one for each choice, or none at all.

        A token is worth its row only if it is accepted with a chance of at least `min_acceptance`.
        """

    def record_step(self, seconds: float) -> None:
        """The time of one of the served model's decode steps."""


class Speculator:
    def __init__(self, max_draft_tokens: int, runner: Runner, fallback: Proposer | None = None) -> None:
        """The n-gram lookup costs nothing, so it is asked before the `fallback`."""
        self._max_draft_tokens = max_draft_tokens
        self._row_cost = runner.row_cost
        self._can_overlap = runner.can_overlap
        self._proposers: list[Proposer] = [NgramProposer(), fallback] if fallback else [NgramProposer()]

    def record_step(self, seconds: float) -> None:
        for proposer in self._proposers:
            proposer.record_step(seconds)

    def is_worth_drafting(self, sequences: int) -> bool:
        """Whether drafts could speed up a batch of this size, if all their tokens were accepted."""
        return sequences > 0 and self._max_draft_tokens > 0 and self._rows_cost(sequences) < 1

    def expects_drafts(self, choices: Sequence[Choice]) -> bool:
        """Whether the next step is likely to have drafts, judged without the tokens in flight."""
        return self._can_always_draft or bool(self.drafts(choices))

    def drafts(self, choices: Sequence[Choice]) -> list[list[int]]:
        """A draft for each choice of a batch, or none at all if they would not save time."""
        rows_cost = self._rows_cost(len(choices))
        for proposer in self._proposers.copy():
            min_acceptance = rows_cost if proposer is self._proposers[-1] else max(rows_cost, SURE_ENOUGH)
            try:
                if drafts := proposer.propose(choices, self._max_draft_tokens, min_acceptance):
                    return drafts
            except Exception:
                log.exception("The draft model failed, and is no longer used. Replies are not affected.")
                self._proposers.remove(proposer)
        return []

    @property
    def _can_always_draft(self) -> bool:
        return any(proposer.can_always_draft for proposer in self._proposers)

    def _rows_cost(self, sequences: int) -> float:
        """An accepted token saves one choice a step, while its row slows the step for all of them."""
        # Beside a draft model, small batches never overlap, so a draft loses nothing by it.
        loses_overlap = self._can_overlap and not self._can_always_draft
        return self._row_cost * sequences + (OVERLAP_COST if loses_overlap else 0)

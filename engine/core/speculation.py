"""Speculative decoding: decides how many draft tokens a step should verify."""

import logging
from collections.abc import Sequence

from engine.backends.runner import Runner
from engine.core.choice import Choice
from engine.core.draft_model import DraftModel

log = logging.getLogger("rushlight.engine")

# A lookup costs nothing, but beside a draft model it is used only if it is this likely to be right.
LOOKUP_BESIDE_A_MODEL = 0.6
# A step with drafts does not overlap the next. This estimates the time that is lost, as a share of a step.
OVERLAP_COST = 0.3


class Speculator:
    def __init__(self, max_draft_tokens: int, runner: Runner, draft_model: DraftModel | None = None) -> None:
        self._max_draft_tokens = max_draft_tokens
        self._row_cost = runner.row_cost
        self._overlap_cost = OVERLAP_COST if runner.can_overlap else 0.0
        self._draft_model = draft_model

    def record_step(self, seconds: float) -> None:
        if self._draft_model:
            self._draft_model.record_step(seconds)

    def may_pay(self, sequences: int) -> bool:
        """Whether drafts could speed up a batch of this size, if all their tokens were accepted."""
        return sequences > 0 and self._max_draft_tokens > 0 and self._rows_cost(sequences) < 1

    def expects_drafts(self, choices: Sequence[Choice]) -> bool:
        """Whether the next step is likely to have drafts, judged without the tokens in flight."""
        return bool(self._draft_model or self._looked_up(choices, self._rows_cost(len(choices))))

    def drafts(self, choices: Sequence[Choice]) -> list[list[int]]:
        """A draft for each choice of a batch, or none at all if they would not pay."""
        rows_cost = self._rows_cost(len(choices))
        if not self._draft_model:
            return self._looked_up(choices, rows_cost)
        if drafts := self._looked_up(choices, max(rows_cost, LOOKUP_BESIDE_A_MODEL)):
            return drafts
        limit = min(self._max_draft_tokens, *(choice.draft_room for choice in choices))
        try:
            return self._draft_model.drafts([choice.sequence for choice in choices], limit, rows_cost)
        except Exception:
            log.exception("The draft model failed, and is no longer used. Replies are not affected.")
            self._draft_model = None
            return []

    def _rows_cost(self, sequences: int) -> float:
        """An accepted token saves one choice a step, while its row slows the step for all of them."""
        # Beside a draft model, small batches never overlap, so a draft loses nothing by it.
        return self._row_cost * sequences + (0 if self._draft_model else self._overlap_cost)

    def _looked_up(self, choices: Sequence[Choice], min_acceptance: float) -> list[list[int]]:
        drafts = [self._draft(choice, min_acceptance) for choice in choices]
        # All are cut to one length, so that no reply is slowed for the sake of another.
        length = min(map(len, drafts))
        return [draft[:length] for draft in drafts] if length else []

    def _draft(self, choice: Choice, min_acceptance: float) -> list[int]:
        try:
            return choice.draft(self._max_draft_tokens, min_acceptance)
        except Exception as error:
            choice.error = error
            return []

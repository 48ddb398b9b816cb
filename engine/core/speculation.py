"""Speculative decoding: decides how many draft tokens a step should verify."""

import logging
from collections.abc import Sequence

from engine.core.choice import Choice
from engine.core.draft_model import DraftModel

log = logging.getLogger("rushlight.engine")

# A lookup costs nothing, but beside a draft model it is used only if it is this likely to be right.
LOOKUP_BESIDE_A_MODEL = 0.6


class Speculator:
    def __init__(self, max_draft_tokens: int, row_cost: float, draft_model: DraftModel | None = None) -> None:
        self._max_draft_tokens = max_draft_tokens
        self._row_cost = row_cost
        self._draft_model = draft_model

    def record_step(self, seconds: float) -> None:
        if self._draft_model:
            self._draft_model.record_step(seconds)

    def drafts(self, choices: Sequence[Choice]) -> list[list[int]]:
        """A draft for each choice of a batch, or none at all if they would not pay."""
        # An accepted token saves one choice a step, while its row slows the step for all of them.
        rows_cost = self._row_cost * len(choices)
        if rows_cost >= 1 or not self._max_draft_tokens or not choices:
            return []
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

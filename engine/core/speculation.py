"""Speculative decoding: decides how many draft tokens a step should verify."""

from collections.abc import Sequence

from engine.core.choice import Choice


class Speculator:
    def __init__(self, max_draft_tokens: int, row_cost: float) -> None:
        self._max_draft_tokens = max_draft_tokens
        self._row_cost = row_cost

    def drafts(self, choices: Sequence[Choice]) -> list[list[int]]:
        """A draft for each choice of a batch, or none at all if they would not pay."""
        # An accepted token saves one choice a step, while its row slows the step for all of them.
        min_acceptance = self._row_cost * len(choices)
        if min_acceptance >= 1 or not self._max_draft_tokens:
            return []
        drafts = [self._draft(choice, min_acceptance) for choice in choices]
        # All are cut to one length, so that no reply is slowed for the sake of another.
        length = min(map(len, drafts), default=0)
        return [draft[:length] for draft in drafts] if length else []

    def _draft(self, choice: Choice, min_acceptance: float) -> list[int]:
        try:
            return choice.draft(self._max_draft_tokens, min_acceptance)
        except Exception as error:
            choice.error = error
            return []

"""Scheduling for an encoder, which must read each input in one step."""

from engine.core.scheduler import Scheduler
from engine.sequence import Span


class WholePromptScheduler(Scheduler):
    """Packs whole inputs into a step, with the owners taking turns. The first may exceed the budget."""

    def schedule(self, prefill_budget: int) -> list[Span]:
        spans: list[Span] = []
        while owners := self._owners_by_turn():
            sequence = self.waiting.of(owners[0])[0]
            if (spans and sequence.pending > prefill_budget) or not self._admit(sequence):
                break
            prefill_budget -= sequence.pending
            spans.append(self._advance(sequence, sequence.pending))
        return spans

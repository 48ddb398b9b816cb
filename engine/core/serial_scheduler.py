"""Scheduling for a runner that gains nothing from a batch."""

from collections import deque

from engine.cache.manager import CacheManager
from engine.core.scheduler import Scheduler
from engine.sequence import Sequence, Span


class SerialScheduler(Scheduler):
    """A step is one forward pass of one sequence, and the running sequences take turns.

    So however slow the model is, a step is never longer than a single pass.
    """

    def __init__(self, cache: CacheManager, max_batch: int, max_sampled: int, has_free_prefill: bool) -> None:
        """The last two are the runner's `SerialPasses`."""
        super().__init__(cache, max_batch)
        self._max_sampled = max_sampled
        self._has_free_prefill = has_free_prefill
        self._turns: deque[Sequence] = deque()

    def schedule(self, prefill_budget: int) -> list[Span]:
        if self._grow_running():
            self._admit_for_each_owner()
        if not self.running:
            return []
        sequence = self._next_in_turn()
        unsampled = max(sequence.first_sampled - sequence.computed, 0)
        budget = unsampled + prefill_budget if self._has_free_prefill else prefill_budget
        return [self._advance(sequence, min(sequence.pending, budget, unsampled + self._max_sampled))]

    def _next_in_turn(self) -> Sequence:
        newcomers = [sequence for sequence in self.running if sequence not in self._turns]
        self._turns = deque(sequence for sequence in self._turns if sequence in self.running)
        self._turns += newcomers
        self._turns.rotate(-1)
        return self._turns[-1]

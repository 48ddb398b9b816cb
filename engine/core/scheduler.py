"""Continuous batching with chunked prefill: who runs in a step, and with how many tokens."""

from collections import deque

from engine.cache.manager import CacheManager
from engine.sequence import Sequence, Span


class Scheduler:
    """Prompts are prefilled in order, so only the newest running sequence can be part-way through its own.

    A block is published in the step that fills it, and the next sequence to be admitted already finds it.
    So requests that arrive together, and the choices of one request, compute their common prefix once.
    """

    def __init__(self, cache: CacheManager, max_batch: int) -> None:
        self.cache = cache
        self.max_batch = max_batch
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.cache.save_all_blocks(sequence)
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Free a running sequence's blocks, and put it first in the queue to be recomputed."""
        self._stop(sequence)
        self.waiting.appendleft(sequence)

    def schedule(self, prefill_budget: int) -> list[Span]:
        """Plan a step: one token for each decoding sequence, and up to `prefill_budget` prompt tokens."""
        had_room = self._grow_running()
        spans: list[Span] = []
        # Admitting a sequence right after a preemption would only cause another.
        while len(spans) < len(self.running) or (had_room and prefill_budget > 0 and self._admit()):
            sequence = self.running[len(spans)]
            if sequence.is_decoding:
                spans.append(self._advance(sequence, 1))
            else:
                chunk = min(sequence.pending, prefill_budget)
                prefill_budget -= chunk
                spans.append(self._advance(sequence, chunk))
        return spans

    def add_draft(self, span: Span, draft: list[int]) -> Span:
        """Append draft tokens to a decode span, unless they would need a preemption."""
        if not self.cache.grow(span.sequence, span.end + len(draft)):
            return span
        return span._replace(tokens=span.tokens + draft, sampled=1 + len(draft))

    def accept_draft_token(self, sequence: Sequence) -> None:
        """The sequence's newest token was drafted, so this step has computed its keys and values."""
        sequence.computed += 1
        self.cache.publish(sequence)

    def _grow_running(self) -> bool:
        """Give each running sequence a slot for its next token. Returns False if that took a preemption."""
        had_room = True
        grown = 0
        while grown < len(self.running):
            sequence = self.running[grown]
            if self.cache.grow(sequence, len(sequence.tokens)):
                grown += 1
            else:
                self.preempt(self.running[-1])
                self.preemptions += 1
                had_room = False
        return had_room

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch:
            return False
        if not self.cache.allocate(self.waiting[0]):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _advance(self, sequence: Sequence, tokens: int) -> Span:
        start = sequence.computed
        end = sequence.computed = start + tokens
        self.cache.publish(sequence)
        sampled = max(end - max(sequence.first_sampled, start), 0)
        return Span(sequence.tokens[start:end], start, sequence.blocks, sampled, sequence)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.cache.free(sequence)

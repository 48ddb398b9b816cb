"""Continuous batching: each step gives every live reply a token and reads a piece of the next prompt."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from engine.backends.runner import BLOCK_TOKENS, Span
from engine.cache.blocks import BlockCache
from engine.sequence import Sequence, blocks_for

S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """Prompts are read in order, so at most the newest running sequence is part-way through its own.

    A block is published in the step that fills it. Whoever is admitted next already finds it, so
    requests that arrive together, and the choices of one request, compute their prefix once.
    """

    def __init__(
        self, cache: BlockCache, max_batch: int, is_ready: Callable[[S], bool] = lambda _: True
    ) -> None:
        """`is_ready` may hold back the next in line, while its blocks are fetched."""
        self._is_ready = is_ready
        self.cache = cache
        self.max_batch = max_batch
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def set_aside(self, sequence: S) -> None:
        """It gives up its blocks, and is the next to be computed again."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def schedule(self, prompt_rows: int) -> list[tuple[S, Span]]:
        """Plan a step: a row for each decoding sequence, and up to `prompt_rows` for prompts."""
        plan: list[tuple[S, Span]] = []
        preemptions = self.preemptions
        while True:
            if len(plan) < len(self.running):
                sequence = self.running[len(plan)]
                if not self._make_room(sequence):
                    continue
            elif prompt_rows > 0 and self.preemptions == preemptions and self._admit():
                sequence = self.running[-1]
            else:
                return plan
            rows = 1 if sequence.pending == 1 else min(sequence.pending, prompt_rows)
            prompt_rows -= rows if sequence.pending > 1 else 0
            plan.append((sequence, self._advance(sequence, rows)))

    def extend(self, sequence: S, span: Span, draft: list[int]) -> Span:
        """Add guessed tokens to a decoding span, if there is room without setting anyone aside."""
        missing = blocks_for(len(sequence.tokens) + len(draft)) - len(sequence.blocks)
        if (blocks := self.cache.take(max(missing, 0))) is None:
            return span
        sequence.blocks += blocks
        return span._replace(tokens=span.tokens + draft, sampled=1 + len(draft))

    def confirm(self, sequence: S) -> None:
        """The sequence's newest token is the one that was guessed, so it is computed already."""
        sequence.computed += 1
        self._publish(sequence)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_batch or not self._is_ready(self.waiting[0]):
            return False
        sequence = self.waiting[0]
        shared = self.cache.find(map(sequence.digest, range(sequence.first_sampled // BLOCK_TOKENS)))
        # Room for the whole prompt is taken now, so that half-read prompts don't evict each other.
        blocks = self.cache.take(blocks_for(len(sequence.tokens)) - len(shared), shared)
        if blocks is None:
            return False
        sequence.blocks, sequence.published = blocks, len(shared)
        sequence.computed = len(shared) * BLOCK_TOKENS
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, sequence: S) -> bool:
        """Get the block that the next token needs, or else set the newest sequence aside."""
        missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if missing <= 0:
            return True
        if blocks := self.cache.take(missing):
            sequence.blocks += blocks
            return True
        self.set_aside(self.running[-1])
        self.preemptions += 1
        return False

    def _advance(self, sequence: S, rows: int) -> Span:
        start = sequence.computed
        sequence.computed += rows
        self._publish(sequence)
        tokens = sequence.tokens[start : sequence.computed]
        sampled = max(sequence.computed - max(sequence.first_sampled, start), 0)
        return Span(tokens, start, sequence.blocks, sampled, sequence)

    def _publish(self, sequence: S) -> None:
        while sequence.published < sequence.computed // BLOCK_TOKENS:
            self.cache.publish(sequence.blocks[sequence.published], sequence.digest(sequence.published))
            sequence.published += 1

    def _release(self, sequence: S) -> None:
        self.cache.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.published, sequence.kept = [], 0, 0, 0

"""Wakes the event loop for many streams at once, and less often the more of them there are.

A write to a socket costs several times what the rest of a token does. So when many streams run, each gets
its tokens a few at a time, in one write.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache

# A write takes about an eighth of this, which bounds the share of the time that goes on writes.
PAUSE_SECONDS_PER_STREAM = 0.0008
# Text that arrives five times a second still reads as a stream.
LONGEST_PAUSE_SECONDS = 0.2
# A few streams are never made to wait.
SHORTEST_PAUSE_SECONDS = 0.01


class Courier:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: deque[Callable[[], None]] = deque()
        self._is_round_scheduled = False

    def call_now(self, callback: Callable[[], None]) -> None:
        """Any thread may call this. An engine's last events may come after the event loop has closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def call_in_next_round(self, callback: Callable[[], None]) -> None:
        """Any thread may call this."""
        self._due.append(callback)
        if not self._is_round_scheduled:
            self._is_round_scheduled = True
            self.call_now(self._run_round)

    def _run_round(self) -> None:
        pause = min(len(self._due) * PAUSE_SECONDS_PER_STREAM, LONGEST_PAUSE_SECONDS)
        if pause >= SHORTEST_PAUSE_SECONDS:
            self._loop.call_later(pause, self._run_round)
        else:
            # This is cleared before the queue is read, so a later callback schedules its own round.
            self._is_round_scheduled = False
        for _ in range(len(self._due)):
            self._due.popleft()()


@cache
def courier_of(loop: asyncio.AbstractEventLoop) -> Courier:
    return Courier(loop)

"""Keeps as many lines in flight as the server has room for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

# A refused line may have wasted work, so the limit is probed only once in this many replies.
REPLIES_PER_RAISE = 4


@dataclass
class Attempt:
    was_refused: bool = False  # for want of room; whoever makes the attempt sets it
    was_alone: bool = False  # from its start to its end


class Throttle:
    """A refusal lowers the limit to the number of lines that did fit, and replies slowly raise it again."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._limit = float(most)
        self._in_flight = 0
        self._attempts = 0
        self._changed = asyncio.Condition()

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[Attempt]:
        """Wait until there is room for one more."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._free_places() > 0)
            began_alone = self._in_flight == 0
            self._in_flight += 1
            self._attempts += 1
            number = self._attempts
        attempt = Attempt()
        try:
            yield attempt
        finally:
            async with self._changed:
                self._in_flight -= 1
                attempt.was_alone = began_alone and number == self._attempts
                if attempt.was_refused:
                    self._limit = max(1, min(self._limit, self._in_flight))
                else:
                    self._limit = min(self._most, self._limit + 1 / REPLIES_PER_RAISE)
                self._changed.notify(self._free_places())

    def _free_places(self) -> int:
        return max(0, int(self._limit) - self._in_flight)

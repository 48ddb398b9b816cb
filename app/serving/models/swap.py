"""Makes room for a load by draining the busy models that hold the memory."""

import time
from collections.abc import Sequence

from app.serving.models.slot import Slot


class Swap:
    """The load that is first in line for memory. Only it may unload other models until it ends."""

    def __init__(self, incoming: Slot) -> None:
        self.incoming = incoming
        self.unloaded: set[Slot] = set()  # to make this room, so they may not take it back
        self._draining: Slot | None = None
        self._draining_since = time.monotonic()

    @property
    def last_progress(self) -> float:
        """When the drain began, or the last of its requests ended."""
        return max(self._draining_since, self._draining.last_used if self._draining else 0)

    def drain_one_of(self, in_the_way: Sequence[Slot]) -> None:
        """Pause the least recently used of these, unless one of them is draining already."""
        if self._draining in in_the_way or not in_the_way:
            return
        self.end()
        self._draining = min(in_the_way, key=lambda slot: slot.last_used)
        self._draining_since = time.monotonic()
        self._draining.pause()

    def end(self) -> None:
        if self._draining:
            self._draining.resume()

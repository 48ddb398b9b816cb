"""Engines that share a device run their steps one at a time, and get equal shares of its time."""

import threading
import time
from collections import defaultdict

# A step that takes longer than this may have hung, so the other engines stop waiting for it.
LONGEST_TURN_SECONDS = 2.0


class DeviceQueue:
    """The engine that has run the least goes next. An idle engine saves up no credit."""

    def __init__(self) -> None:
        self._changed = threading.Condition()  # guards all of the below
        self._seconds_used: dict[object, float] = {}  # by engine, for those that run or wait
        self._running: object | None = None
        self._turn_began = 0.0

    def take_turn(self, engine: object) -> None:
        """End the engine's turn if it has one, and wait for its next."""
        with self._changed:
            self._end_turn(engine)
            used = self._seconds_used
            if engine not in used:
                used[engine] = min(used.values(), default=0.0)
            while self._running is not None or used[engine] > min(used.values()):
                seconds_left = self._turn_began + LONGEST_TURN_SECONDS - time.monotonic()
                if self._running is not None and seconds_left <= 0:
                    self._leave(self._running)
                else:
                    self._changed.wait(seconds_left if seconds_left > 0 else LONGEST_TURN_SECONDS)
            self._running, self._turn_began = engine, time.monotonic()

    def leave(self, engine: object) -> None:
        """The engine has nothing more to run."""
        with self._changed:
            self._leave(engine)

    def _leave(self, engine: object) -> None:
        self._end_turn(engine)
        self._seconds_used.pop(engine, None)

    def _end_turn(self, engine: object) -> None:
        if self._running is engine:
            self._seconds_used[engine] += time.monotonic() - self._turn_began
            self._running = None
            self._changed.notify_all()


QUEUES = defaultdict[str, DeviceQueue](DeviceQueue)  # by device

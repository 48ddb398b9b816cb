"""The handle on a request that the engine has accepted."""

import logging
from collections.abc import Callable

from engine.request import Event, Listener, Request

log = logging.getLogger("rushlight.engine")


class Job:
    """Only `cancel` may be called from outside the engine."""

    def __init__(self, request: Request, listener: Listener, on_end: Callable[["Job"], None]) -> None:
        self.request = request
        self.on_end = on_end
        self.cancelled = False
        self._listener = listener

    def cancel(self) -> None:
        """Free the request's place at the next step. It is harmless once the request is over."""
        self.cancelled = True

    def emit(self, event: Event) -> None:
        try:
            self._listener(event)
        except Exception:
            log.exception("A listener failed, so its request is cancelled")
            self.cancel()

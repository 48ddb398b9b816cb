"""Ends the server so that no client is left with half a reply and no word."""

import logging
import math
import signal
import time
from types import FrameType

import uvicorn

from engine import Engine

log = logging.getLogger("rushlight")


class DrainingServer(uvicorn.Server):
    """Keeps listening while it drains, so that a load balancer sees `/ready` fail."""

    def __init__(self, config: uvicorn.Config, engine: Engine, drain_seconds: float) -> None:
        super().__init__(config)
        self._engine, self._drain_seconds = engine, drain_seconds
        self._deadline = math.inf
        self._announced = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ctrl-C, or a second signal, does not wait. A handler may take no lock, so the next tick acts."""
        waits = sig == signal.SIGTERM and self._deadline == math.inf
        self._deadline = time.monotonic() + self._drain_seconds * waits

    async def on_tick(self, counter: int) -> bool:
        if self._deadline == math.inf:
            return await super().on_tick(counter)
        self._engine.drain()
        load = self._engine.load()
        if not self._announced:
            self._announced = True
            log.info("Shutting down", extra={"facts": {"open_requests": load.running + load.waiting}})
        if self.server_state.tasks and time.monotonic() < self._deadline:
            return False
        self._engine.stop("The server is shutting down.")
        return True

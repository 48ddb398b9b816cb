"""Ends the server so that every open request gets either its reply or an error."""

import logging
import signal
import time
from types import FrameType

import uvicorn

from app.process.connections import GuardedConnection
from app.serving.models.registry import ModelRegistry

log = logging.getLogger("rushlight")
TICKS_PER_SWEEP = 10  # uvicorn ticks ten times a second


class DrainingServer(uvicorn.Server):
    """Keeps listening while it drains, so that a load balancer sees `/ready` fail."""

    def __init__(self, config: uvicorn.Config, models: ModelRegistry, drain_seconds: float) -> None:
        super().__init__(config)
        self._models = models
        self._drain_seconds = drain_seconds
        self._deadline: float | None = None
        self._is_draining = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal handler may take no lock, so this only sets the deadline that the next tick acts on."""
        is_first_sigterm = sig == signal.SIGTERM and self._deadline is None
        grace_seconds = self._drain_seconds if is_first_sigterm else 0
        self._deadline = time.monotonic() + grace_seconds

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SWEEP == 0:
            for connection in self.server_state.connections:
                if isinstance(connection, GuardedConnection):
                    connection.drop_if_expired()
        if self._deadline is None:
            return await super().on_tick(counter)
        if not self._is_draining:
            self._start_draining()
        if self.server_state.tasks and time.monotonic() < self._deadline:
            return False
        for engine in self._models.engines():
            engine.stop("The server is shutting down.")
        return True

    def _start_draining(self) -> None:
        self._is_draining = True
        self._models.drain()
        open_requests = sum(load.running + load.waiting for load in self._models.loads().values())
        log.info("Shutting down", extra={"facts": {"open_requests": open_requests}})

"""Runs the server's process: binds the port, loads the first model, serves, and drains at the end."""

import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import FrameType

import uvicorn

from app.api.table import ROUTES
from app.chat.prompt.template import Template, named_format
from app.config.settings import Settings
from app.http.access import is_loopback
from app.http.factory import create_app
from app.process.banner import address, banner
from app.process.connections import GuardedConnection, bind, port_errors, raise_descriptor_limit
from app.process.logs import set_up_logging
from app.serving.models.manager import ModelManager
from app.serving.service import Service
from engine import release_memory

log = logging.getLogger("rushlight")
TICKS_PER_SWEEP = 10  # uvicorn ticks ten times a second

# This is longer than clients' and proxies' own, so that they never reuse a connection as it closes.
KEEP_ALIVE_SECONDS = 75
# After the drain, the last events have this long to reach their clients.
SHUTDOWN_SECONDS = 2
# Each step needs the GIL a few times, and by default would wait 5 ms for it behind a large request.
GIL_SWITCH_SECONDS = 0.0005
# A step of a large batch makes thousands of short-lived objects, and by default every 700 start a collection.
OBJECTS_PER_COLLECTION = 20_000


class DrainingServer(uvicorn.Server):
    """Keeps listening while it drains, so that a load balancer sees `/ready` fail."""

    def __init__(self, config: uvicorn.Config, models: ModelManager, drain_seconds: float) -> None:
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


def print_banner(service: Service, url: str) -> None:
    print(banner(service, url), flush=True)


def serve(settings: Settings, on_ready: Callable[[Service, str], None] = print_banner) -> None:
    set_up_process(settings)
    # A port in use is reported now, and not after the model has loaded.
    with bind(settings) as listener, running_service(settings) as service:
        config = uvicorn_config(service)
        with port_errors(settings):
            listener.listen(config.backlog)
        on_ready(service, address(settings, listener.getsockname()[1]))
        warn_if_open(settings)
        DrainingServer(config, service.models, settings.drain_seconds).run([listener])


@contextmanager
def running_service(settings: Settings, pins_every_model: bool = False) -> Iterator[Service]:
    for name in (settings.chat_template, *(entry.own.get("chat_template") for entry in settings.models)):
        if name:  # a bad template is reported before any model is downloaded
            Template(named_format(name).template, {})
    service = Service(settings)
    with collector_paused():
        service.models.start(settings, pins_every_model)
    with closing(service.models):
        # Later collections skip all that start-up made, since scanning it would pause every stream.
        release_memory()
        gc.freeze()
        yield service
    if service.models.stuck:
        os._exit(0)  # the interpreter would wait for the stuck step or load, or crash under it


def uvicorn_config(service: Service) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(service, ROUTES),
        interface="asgi3",
        http=GuardedConnection,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )


def set_up_process(settings: Settings) -> None:
    set_up_logging(settings)
    raise_descriptor_limit()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.setswitchinterval(GIL_SWITCH_SECONDS)
    gc.set_threshold(OBJECTS_PER_COLLECTION)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch makes many objects and little garbage, so collecting meanwhile only slows the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def warn_if_open(settings: Settings) -> None:
    if not settings.api_key and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)

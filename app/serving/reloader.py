"""--watch: loads each newer checkpoint beside the served one, switches to it, and frees the old one."""

import gc
import logging
import queue
import threading
import time
from contextlib import ExitStack

from app.errors import StartupError
from app.serving.deployment import Deployment
from app.serving.service import Service
from engine import (
    CheckpointWatch,
    Engine,
    Event,
    Failed,
    LoadError,
    Output,
    Request,
    Sampling,
    load_engine,
    release_memory,
)

log = logging.getLogger("rushlight.watch")
POLL_SECONDS = 0.25
# Long replies keep old weights in memory. With this many such copies, a newer checkpoint has to wait.
MAX_RETIRING = 2
CLOSING_SECONDS = 1.0


class Reloader:
    def __init__(self, service: Service, watch: CheckpointWatch) -> None:
        self._service = service
        self._models = service.models
        self._watch = watch
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reloader", daemon=True)
        self._outcomes = service.metrics.reloads(service.models.default.names[0])
        self._has_failed = False  # to load the files as they are now

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._log_steps("Watching for a newer checkpoint")
        self._thread.start()

    def stop(self) -> None:
        """A load cannot be interrupted, so this may leave it `busy`."""
        self._closed.set()
        self._thread.join(CLOSING_SECONDS)

    def _run(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                self._close_unused()
                if self._models.retiring < MAX_RETIRING and self._watch.poll():
                    self._reload_if_stale()
            except Exception:
                log.exception("Watching the checkpoint failed, and goes on")

    def _close_unused(self) -> None:
        unused = self._models.take_unused()
        if not unused:
            return
        while unused:
            unused.pop().close()
        collect_all()
        log.info("Freed the earlier weights")
        if self._has_failed:
            self._watch.retry()  # memory may have been what it lacked

    def _reload_if_stale(self) -> None:
        began = time.perf_counter()
        try:
            has_switched = self._watch.is_stale(self._models.current.engine.models) and self._reload()
        except Exception as error:
            # A half-written file can make a reader raise anything.
            is_explained = isinstance(error, LoadError | StartupError)
            cause = " ".join((str(error) if is_explained else repr(error)).split())
            log.warning("The new checkpoint was not loaded, and is tried again when it changes: %s", cause)
            self._outcomes["failed"].inc()
            self._has_failed = True
        else:
            self._has_failed = False
            if not has_switched:
                return
            self._outcomes["loaded"].inc()
            self._log_steps("Serving the new checkpoint", seconds=round(time.perf_counter() - began, 2))
        if self._has_failed:
            collect_all()

    def _reload(self) -> bool:
        old, settings = self._models.current, self._service.settings
        with ExitStack() as unless_served:
            engine = load_engine(self._watch.options, replacing=old.engine).__enter__()
            unless_served.callback(engine.close)
            try_out(engine)
            new = Deployment(engine, settings, self._service.metrics, old.names)
            self._watch.accept(engine.models)
            if not self._models.switch_to(new):
                return False
            unless_served.pop_all()
        for before, after in zip(old.engine.models, engine.models, strict=True):
            for notice in after.notices:
                if notice not in before.notices:
                    log.info(notice)
        return True

    def _log_steps(self, message: str, **facts: object) -> None:
        for served in self._models:
            step = {} if served.model.step is None else {"step": served.model.step}
            log.info(message, extra={"facts": {"model": served.names[0], **step, **facts}})


def try_out(engine: Engine) -> None:
    """A run that has diverged can save finite weights whose logits are not."""
    for adapter in range(len(engine.models)):
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        engine.submit(Request(prompts=[[0]], adapter=adapter, sampling=Sampling(max_tokens=1)), events.put)
        while not isinstance(event := events.get(), Output):
            if isinstance(event, Failed):
                raise LoadError(event.message)


def collect_all() -> None:
    """What start-up made is frozen to keep collections short, and the first engine is among it."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    release_memory()
    if was_frozen:
        gc.freeze()

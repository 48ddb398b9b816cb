"""--watch: loads each newer checkpoint beside the served one, and switches to it."""

import logging
import queue
import time
from contextlib import ExitStack
from typing import Literal

from app.errors import StartupError
from app.serving.deployment import Deployment
from app.serving.metrics import Metrics
from app.serving.slot import Slot
from engine import (
    CheckpointWatch,
    Engine,
    Event,
    Failed,
    LoadError,
    Output,
    Request,
    Sampling,
    SharedMemory,
    load_engine,
)

log = logging.getLogger("rushlight.watch")
# Long replies keep old weights in memory. With this many such copies, a newer checkpoint has to wait.
MAX_RETIRING = 2


class Reloader:
    def __init__(
        self, slot: Slot, watch: CheckpointWatch, memory: SharedMemory | None, metrics: Metrics
    ) -> None:
        self.watch = watch
        self._slot = slot
        self._memory = memory
        self._outcomes = metrics.reloads(slot.name)
        self._has_failed = False  # to load the files as they are now

    def announce(self) -> None:
        self._log_steps("Watching for a newer checkpoint")

    def retry_if_failed(self) -> None:
        if self._has_failed:
            self.watch.retry()

    def poll(self) -> Literal["loaded", "failed"] | None:
        """A model that is not loaded is only followed, so that its next load takes the newest files."""
        if self._slot.retiring >= MAX_RETIRING or not self.watch.poll() or not self._slot.current:
            return None
        began, old = time.perf_counter(), self._slot.current.engine
        self._has_failed = False
        try:
            if not self.watch.is_stale(old.models) or not self._reload(old):
                return None
        except Exception as error:  # a half-written file can make a reader raise anything
            message = "The new checkpoint was not loaded, and is tried again when it changes: %s"
            log.warning(message, cause_of(error), extra={"facts": {"model": self._slot.name}})
            self._outcomes["failed"].inc()
            self._has_failed = True
            return "failed"
        self._outcomes["loaded"].inc()
        self._log_steps("Serving the new checkpoint", seconds=round(time.perf_counter() - began, 2))
        return "loaded"

    def _reload(self, old: Engine) -> bool:
        with ExitStack() as unless_served:
            engine = load_engine(self.watch.options, replacing=old, memory=self._memory).__enter__()
            unless_served.callback(engine.close)
            try_out(engine)
            new = Deployment(engine, self._slot.settings)
            self.watch.accept(engine.models)
            if not self._slot.switch_to(new):
                return False
            unless_served.pop_all()
        for before, after in zip(old.models, engine.models, strict=True):
            for notice in after.notices:
                if notice not in before.notices:
                    log.info(notice)
        return True

    def _log_steps(self, message: str, **facts: object) -> None:
        for listing in self._slot.listings:
            step = {} if listing.facts.step is None else {"step": listing.facts.step}
            log.info(message, extra={"facts": {"model": listing.names[0], **step, **facts}})


def try_out(engine: Engine) -> None:
    """A run that has diverged can save finite weights whose logits are not."""
    for adapter in range(len(engine.models)):
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        engine.submit(Request(prompts=[[0]], adapter=adapter, sampling=Sampling(max_tokens=1)), events.put)
        while not isinstance(event := events.get(), Output):
            if isinstance(event, Failed):
                raise LoadError(event.message)


def cause_of(error: Exception) -> str:
    is_explained = isinstance(error, LoadError | StartupError)
    return " ".join((str(error) if is_explained else repr(error)).split())

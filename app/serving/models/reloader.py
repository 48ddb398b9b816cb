"""--watch: loads each newer checkpoint beside the served one, and switches to it."""

import logging
import queue
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal

from app.errors import StartupError
from app.serving.metrics import Metrics
from app.serving.models.deployment import Deployment
from app.serving.models.slot import Slot
from engine import (
    CheckpointWatch,
    Engine,
    Event,
    Failed,
    LoadError,
    NoRoom,
    OutOfMemory,
    Output,
    Request,
    Sampling,
    SharedMemory,
    UnfinishedSave,
    load_engine,
)

log = logging.getLogger("rushlight.watch")
# Long replies keep old weights in memory. With this many such copies, a newer checkpoint has to wait.
MAX_RETIRING = 2
# The loads that test what the checkpoint leaves to be assumed. A run's first saves may be too raw to show it.
TESTED_LOADS = (1, 4, 16, 64, 256)


class Reloader:
    def __init__(
        self, slot: Slot, watch: CheckpointWatch, memory: SharedMemory | None, metrics: Metrics
    ) -> None:
        self.watch = watch
        self._slot = slot
        self._memory = memory
        self._outcomes = metrics.reloads(slot.name)
        self._failure: type[Exception] | None = None  # to load the files as they are now

    @property
    def has_broken_files(self) -> bool:
        """A checkpoint that only lacked room beside the old one will load once that has gone."""
        return self._failure is not None and not issubclass(self._failure, OutOfMemory)

    def announce(self) -> None:
        self._log_steps("Watching for a newer checkpoint")

    def retry_if_failed(self) -> None:
        if self._failure:
            self.watch.retry()

    def poll(self) -> Literal["loaded", "failed"] | None:
        """A model that is not loaded is only followed, so that its next load takes the newest files."""
        if self._slot.retiring >= MAX_RETIRING or not self.watch.poll():
            return None
        if not self._slot.current:
            self._slot.allow_retry()
            return None
        began, old = time.perf_counter(), self._slot.current.engine
        self._failure = None
        try:
            if not self.watch.is_stale(old.models) or not self._load(replacing=old):
                return None
        except Exception as error:  # a half-written file can make a reader raise anything
            message = "The new checkpoint was not loaded, and is tried again when it changes: %s"
            log.warning(message, cause_of(error), extra={"facts": {"model": self._slot.name}})
            self._outcomes["failed"].inc()
            self._failure = type(error)
            return "failed"
        self._outcomes["loaded"].inc()
        self._log_steps("Serving the new checkpoint", seconds=round(time.perf_counter() - began, 2))
        return "loaded"

    def load_on_demand(self) -> None:
        """For a model that is not loaded. Raises `UnfinishedSave` while its checkpoint is being saved."""
        try:
            self.watch.check_whole()
            self._load(replacing=None)
        except (NoRoom, UnfinishedSave):
            raise
        except Exception:
            self.watch.check_at_rest()  # a save that began meanwhile is the likelier cause
            raise
        self._failure = None

    def _load(self, replacing: Engine | None) -> bool:
        def check(engine: Engine) -> None:
            try_out(engine)
            self.watch.accept(engine.models)

        tests = self._slot.loads + 1 in TESTED_LOADS
        engine = load_engine(self.watch.options, replacing, self._memory, tests_assumptions=tests)
        return deploy(self._slot, engine, check)

    def _log_steps(self, message: str, **facts: object) -> None:
        for listing in self._slot.listings:
            step = {} if listing.facts.step is None else {"step": listing.facts.step}
            log.info(message, extra={"facts": {"model": listing.names[0], **step, **facts}})


def deploy(slot: Slot, engine: Engine, check: Callable[[Engine], None]) -> bool:
    """Start an engine and switch the slot to it. It is closed if `check` raises, or during shutdown."""
    shown = [listing.facts.notices for listing in slot.listings]
    with ExitStack() as unless_served:
        unless_served.callback(engine.__enter__().close)
        deployment = Deployment(engine, slot.settings)
        check(engine)
        if not slot.switch_to(deployment):
            return False
        unless_served.pop_all()
    # `batch` and `chat` show only warnings, and no banner follows this load.
    for listing, before in zip(slot.listings, shown, strict=True):
        for notice in listing.facts.notices:
            if notice not in before:
                log.warning(notice, extra={"facts": {"model": listing.names[0]}})
    return True


def try_out(engine: Engine) -> None:
    """A run that has diverged can save finite weights whose logits are not."""
    if engine.model.task != "generate":  # its load has run a first input
        return
    for adapter in range(len(engine.models)):
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        engine.submit(Request(prompts=[[0]], adapter=adapter, sampling=Sampling(max_tokens=1)), events.put)
        while not isinstance(event := events.get(), Output):
            if isinstance(event, Failed):
                raise LoadError(event.message)


def cause_of(error: Exception) -> str:
    is_explained = isinstance(error, LoadError | StartupError)
    return " ".join((str(error) if is_explained else repr(error)).split())

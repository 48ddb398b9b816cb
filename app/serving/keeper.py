"""The thread that loads a model when a request wants it, and unloads the idle ones."""

import gc
import logging
import threading
import time
from contextlib import ExitStack

from app.errors import StartupError
from app.serving.deployment import Deployment
from app.serving.reloader import Reloader, cause_of
from app.serving.service import Service
from app.serving.slot import Slot
from engine import CheckpointWatch, LoadError, NoRoom, SharedMemory, load_engine, release_memory

log = logging.getLogger("rushlight.models")
POLL_SECONDS = 0.25
# How long a request waits for busy models to fall idle, when they hold the memory that its own needs.
ROOM_SECONDS = 60
CLOSING_SECONDS = 1.0


class Keeper:
    """Models load one at a time, so that each is measured against what the others really hold."""

    def __init__(
        self, service: Service, memory: SharedMemory | None, watches: list[CheckpointWatch | None]
    ) -> None:
        """`watches` has an entry for each slot."""
        self._models = service.models
        self._memory = memory
        self._reloaders = {
            slot: Reloader(slot, watch, memory, service.metrics)
            for slot, watch in zip(self._models.slots, watches, strict=True)
            if watch
        }
        self._loading: Slot | None = None
        self._lacking_room: set[Slot] = set()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="keeper", daemon=True)

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        for reloader in self._reloaders.values():
            reloader.announce()
        self._thread.start()

    def stop(self) -> None:
        """A load cannot be interrupted, so this may leave it `busy`."""
        self._is_closed = True
        self._models.load_wanted.set()
        self._thread.join(CLOSING_SECONDS)

    def unload_least_recently_used(self, device: str) -> bool:
        """A load calls this when memory is short. Returns False if nothing could be freed."""
        if self._close_unused():
            return True
        for slot in self._idle_slots():
            is_in_the_way = any(engine.model.device == device for engine in slot.engines())
            if is_in_the_way and slot is not self._loading and slot.unload_if_idle():
                self._finish_unloading(slot, "memory")
                return True
        return False

    def _run(self) -> None:
        next_poll = 0.0
        while not self._is_closed:
            self._models.load_wanted.wait(POLL_SECONDS)
            self._models.load_wanted.clear()
            try:
                self._close_unused()
                self._load_wanted()
                # A checkpoint counts as whole once two polls agree, so they must not come in a burst.
                if time.monotonic() >= next_poll and not self._is_closed:
                    self._unload_unused_for_long()
                    self._follow_checkpoints()
                    next_poll = time.monotonic() + POLL_SECONDS
            except Exception:
                log.exception("Keeping the models failed, and goes on")

    def _load_wanted(self) -> None:
        wanted = {slot: since for slot in self._models.slots if (since := slot.wanted_since) is not None}
        self._lacking_room &= wanted.keys()
        for slot in sorted(wanted, key=wanted.__getitem__):
            if slot not in self._lacking_room or self._idle_slots():
                self._load(slot)
            if slot in self._lacking_room:
                slot.refuse_for_lack_of_room(asked_before=time.monotonic() - ROOM_SECONDS)

    def _load(self, slot: Slot) -> None:
        began, self._loading = time.perf_counter(), slot
        self._lacking_room.discard(slot)
        try:
            self._deploy(slot)
        except NoRoom:
            self._lacking_room.add(slot)
        except Exception as error:
            is_explained = isinstance(error, LoadError | StartupError)
            log.error("%s could not be loaded. %s", slot.name, cause_of(error), exc_info=not is_explained)
            slot.fail_load(cause_of(error) if is_explained else "The server's log has the cause.")
        else:
            facts = {"model": slot.name, "seconds": round(time.perf_counter() - began, 2)}
            log.info("Loaded a model", extra={"facts": facts})
        collect_all()

    def _deploy(self, slot: Slot) -> None:
        watch = self._reloaders[slot].watch if slot in self._reloaders else None
        with ExitStack() as unless_served:
            engine = load_engine(watch.options if watch else slot.settings, memory=self._memory).__enter__()
            unless_served.callback(engine.close)
            deployment = Deployment(engine, slot.settings)
            if watch:
                watch.accept(engine.models)
            if slot.switch_to(deployment):
                unless_served.pop_all()
        for model in engine.models:
            for notice in model.notices:
                log.info(notice, extra={"facts": {"model": slot.name}})

    def _idle_slots(self) -> list[Slot]:
        """The least recently used comes first."""
        idle = {slot: since for slot in self._models.slots if (since := slot.idle_since) is not None}
        return sorted(idle, key=idle.__getitem__)

    def _unload_unused_for_long(self) -> None:
        for slot in self._models.slots:
            seconds = slot.settings.idle_seconds
            if seconds and slot.unload_if_idle(last_used_before=time.monotonic() - seconds):
                self._finish_unloading(slot, "idle")

    def _finish_unloading(self, slot: Slot, reason: str) -> None:
        self._close_unused()
        slot.unloads_by_reason[reason].inc()
        log.info("Unloaded a model", extra={"facts": {"model": slot.name, "reason": reason}})

    def _follow_checkpoints(self) -> None:
        for slot, reloader in self._reloaders.items():
            self._loading = slot
            if reloader.poll() == "failed":
                collect_all()

    def _close_unused(self) -> bool:
        unused = [engine for slot in self._models.slots for engine in slot.take_unused()]
        if not unused:
            return False
        while unused:
            unused.pop().close()
        collect_all()
        # Memory may be all that these lacked.
        self._lacking_room.clear()
        for reloader in self._reloaders.values():
            reloader.retry_if_failed()
        return True


def collect_all() -> None:
    """What start-up made is frozen to keep collections short, and the first engine is among it."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    release_memory()
    if was_frozen:
        gc.freeze()

"""The thread that loads a model when a request wants it, and unloads the idle ones."""

import gc
import logging
import threading
import time

from app.errors import StartupError
from app.serving.models.reloader import Reloader, cause_of, deploy
from app.serving.models.slot import Slot
from app.serving.models.swap import Swap
from app.serving.service import Service
from engine import (
    CheckpointPin,
    CheckpointWatch,
    LoadError,
    NoRoom,
    SharedMemory,
    UnfinishedSave,
    load_engine,
    release_memory,
)

log = logging.getLogger("rushlight.models")
POLL_SECONDS = 0.25
# A load gives up on a drain in which no request has ended for this long. It is the OpenAI SDK's timeout.
ROOM_SECONDS = 600
NO_ROOM = "Busy models hold the memory that it needs. Try again shortly, or raise the server's --memory-mb."
# How long a request waits for a trainer to finish saving its model.
SAVE_SECONDS = 20
CLOSING_SECONDS = 1.0


class Keeper:
    """Models load one at a time, so that each is measured against what the others really hold."""

    def __init__(
        self,
        service: Service,
        memory: SharedMemory | None,
        watches: list[CheckpointWatch | None],
        pins: list[CheckpointPin | None],
    ) -> None:
        """Both lists have an entry for each slot. A model that may be unloaded has a watch or a pin."""
        self._models = service.models
        self._memory = memory
        self._reloaders = {
            slot: Reloader(slot, watch, memory, service.metrics)
            for slot, watch in zip(self._models.slots, watches, strict=True)
            if watch
        }
        self._pins = {slot: pin for slot, pin in zip(self._models.slots, pins, strict=True) if pin}
        self._kept_loaded: set[Slot] = set()  # because their files have changed
        self._loading: Slot | None = None
        self._swap: Swap | None = None
        self._full_device = ""  # the one on which a load last lacked memory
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
        self._full_device = device
        if self._close_unused():
            return True
        if self._swap and self._swap.incoming is not self._loading:
            return False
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
        """Loads go first come, first served. Each one may put the models that it unloads in the line."""
        tried: set[Slot] = set()
        while not self._is_closed and (line := [slot for slot in self._line() if slot not in tried]):
            tried.add(line[0])
            if self._may_load(line[0]):
                self._load(line[0])
        if self._swap and time.monotonic() > self._swap.last_progress + ROOM_SECONDS:
            self._swap.incoming.refuse_waiting(NO_ROOM, code="no_room")
        if self._swap and self._swap.incoming.wanted_since is None:
            self._end_swap_for(self._swap.incoming)

    def _line(self) -> list[Slot]:
        """The models that requests are waiting for, by the longest wait."""
        wanted = {slot: since for slot in self._models.slots if (since := slot.wanted_since) is not None}
        self._lacking_room &= wanted.keys()
        return sorted(wanted, key=wanted.__getitem__)

    def _may_load(self, slot: Slot) -> bool:
        if not self._swap:
            return True
        if slot is self._swap.incoming:
            return slot not in self._lacking_room or bool(self._idle_slots())
        # A small model that fits in the free memory need not wait for the drain.
        return slot not in self._lacking_room and slot not in self._swap.unloaded

    def _load(self, slot: Slot) -> None:
        began, self._loading = time.perf_counter(), slot
        self._lacking_room.discard(slot)
        try:
            self._deploy(slot)
        except NoRoom:
            self._wait_for_room(slot)
        except UnfinishedSave as error:
            asked_before = time.monotonic() - SAVE_SECONDS
            slot.refuse_waiting(cause_of(error), code="checkpoint_incomplete", asked_before=asked_before)
            self._end_swap_for(slot)
            return  # it is tried again at each poll, which is too often to collect garbage
        except Exception as error:
            is_explained = isinstance(error, LoadError | StartupError)
            log.error("%s could not be loaded. %s", slot.name, cause_of(error), exc_info=not is_explained)
            slot.fail_load(cause_of(error) if is_explained else "The server's log has the cause.")
            if slot in self._pins:
                self._pins[slot].note_failure()
            self._end_swap_for(slot)
        else:
            facts = {"model": slot.name, "seconds": round(time.perf_counter() - began, 2)}
            log.info("Loaded a model", extra={"facts": facts})
            self._end_swap_for(slot)
        collect_all()

    def _deploy(self, slot: Slot) -> None:
        if slot in self._reloaders:
            self._reloaders[slot].load_on_demand()
        else:
            pin = self._pins[slot]
            engine = load_engine(
                slot.settings, memory=self._memory, pin=pin, tests_assumptions=not slot.loads
            )
            deploy(slot, engine, lambda _: pin.accept())

    def _wait_for_room(self, slot: Slot) -> None:
        self._lacking_room.add(slot)
        self._swap = self._swap or Swap(slot)
        if self._swap.incoming is slot:
            in_the_way = [each for each in self._models.slots if each.is_working_on(self._full_device)]
            self._swap.drain_one_of(in_the_way)

    def _end_swap_for(self, slot: Slot) -> None:
        if self._swap and self._swap.incoming is slot:
            self._swap.end()
            self._swap = None

    def _idle_slots(self) -> list[Slot]:
        """The least recently used comes first."""
        idle = {slot: since for slot in self._models.slots if (since := slot.idle_since) is not None}
        return sorted(idle, key=idle.__getitem__)

    def _unload_unused_for_long(self) -> None:
        for slot in self._idle_slots():
            seconds = slot.settings.idle_seconds
            if not seconds or slot.last_used > (used_before := time.monotonic() - seconds):
                continue
            if self._can_load_again(slot) and slot.unload_if_idle(used_before):
                self._finish_unloading(slot, "idle")

    def _can_load_again(self, slot: Slot) -> bool:
        """If not, the weights in memory are the only good copy."""
        if slot in self._reloaders:
            return not self._reloaders[slot].has_broken_files
        try:
            self._pins[slot].check_unchanged()
        except LoadError as error:
            if slot not in self._kept_loaded:
                log.warning("%s stays loaded although it is idle. %s", slot.name, error)
            self._kept_loaded.add(slot)
            return False
        self._kept_loaded.discard(slot)
        return True

    def _finish_unloading(self, slot: Slot, reason: str) -> None:
        if self._swap:
            self._swap.unloaded.add(slot)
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

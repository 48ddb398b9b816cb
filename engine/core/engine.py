"""The engine as others see it: it admits requests, runs the loop on a thread, and watches that thread."""

import logging
import threading
from typing import NamedTuple, Self

import torch

from engine.core.job import Job
from engine.core.loop import Loop
from engine.errors import PromptTooLong, QueueFull, Unavailable
from engine.options import EngineOptions
from engine.request import Failed, Listener, Request

log = logging.getLogger("rushlight.engine")
TICK_SECONDS = 0.25
CLOSING_SECONDS = 2.0


class Load(NamedTuple):
    running: int  # requests, as is `waiting`
    waiting: int
    cache_usage: float  # the share of the blocks that running requests hold
    preemptions: int  # since the start


class Engine:
    """Runs between `with engine:` and its end. Its public members may be used from any thread."""

    def __init__(self, loop: Loop, options: EngineOptions) -> None:
        self.model = loop.model
        self._loop, self._stall_seconds = loop, options.stall_seconds
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._watchdog = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._steps = 0

        self._capacity = options.max_batch + options.max_queue
        self._changed = threading.Condition()  # guards the four below
        self._jobs: set[Job] = set()
        self._arrivals: list[Job] = []
        self._admitting, self._stopped = True, False

    def __enter__(self) -> Self:
        self._thread.start()
        self._watchdog.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("The server is shutting down.")
        self._thread.join(CLOSING_SECONDS)
        self._loop.close()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and not self._stopped

    @property
    def admitting(self) -> bool:
        return self._admitting

    @property
    def stuck(self) -> bool:
        """It has been stopped, but a step has not returned."""
        return self._stopped and self._thread.is_alive()

    def load(self) -> Load:
        scheduler = self._loop.scheduler
        with self._changed:
            running = len(self._jobs & self._loop.running_jobs())
            waiting = len(self._jobs) - running
        return Load(running, waiting, scheduler.cache.held / scheduler.cache.size, scheduler.preemptions)

    def check_room(self) -> None:
        """Raise if a request would be refused now, whatever it asks."""
        if not self._admitting:
            raise Unavailable
        if len(self._jobs) >= self._capacity:
            raise QueueFull

    def submit(self, request: Request, listener: Listener) -> Job:
        """Queue a request, or raise at once. Its events go to `listener`."""
        for prompt in request.prompts:
            if len(prompt) + (request.sampling.max_tokens != 0) > self.model.context:
                raise PromptTooLong(len(prompt), self.model.context)
            if not prompt or min(prompt) < 0 or max(prompt) >= self.model.size:
                raise ValueError("a prompt needs at least one token, and only tokens of the vocabulary")
        job = Job(request, listener, self._forget)
        with self._changed:
            self.check_room()
            self._jobs.add(job)
            self._arrivals.append(job)
            self._changed.notify_all()
        return job

    def drain(self) -> None:
        """Take no more requests. The open ones go on."""
        with self._changed:
            self._admitting = False

    def stop(self, reason: str) -> None:
        """Fail the open requests with this message, and run no more steps."""
        with self._changed:
            self._admitting, self._stopped = False, True
            left, self._jobs = self._jobs, set()
            self._changed.notify_all()
        for job in left:
            job.emit(Failed(reason, "engine_stopped"))

    def _forget(self, job: Job) -> None:
        with self._changed:
            self._jobs.discard(job)

    def _serve(self) -> None:
        try:
            with torch.inference_mode():
                while (arrivals := self._await_work()) is not None:
                    self._loop.step(arrivals)
                    self._steps += 1
        except BaseException:
            log.exception("The engine has stopped")
            self.stop("The engine has stopped. The server's log has the cause.")

    def _await_work(self) -> list[Job] | None:
        """Sleep while there is nothing to do. Returns the new jobs, or None once stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._stopped or self._loop.awaits_disk)
            arrivals, self._arrivals = self._arrivals, []
            return None if self._stopped else arrivals

    def _watch(self) -> None:
        """It counts its own ticks, not the clock's, so that a paused machine is not taken for a stall."""
        seen, ticks = self._steps, 0
        while ticks * TICK_SECONDS < self._stall_seconds:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._stopped)
                if self._changed.wait_for(lambda: self._stopped, TICK_SECONDS):
                    return
            seen, ticks = self._steps, ticks + 1 if seen == self._steps else 0
        log.error("A step has taken more than %g seconds, so the engine is given up", self._stall_seconds)
        self.stop("The engine has stopped making progress.")

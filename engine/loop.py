"""The engine: one thread that schedules a step, runs it and records its tokens."""

import logging
import threading
import time
from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.errors import PromptTooLong, QueueFull, Unavailable
from engine.generation.choice import Choice
from engine.job import Job
from engine.model import Model
from engine.request import Failed, Listener, Queued, Request, Started
from engine.scheduling.blocks import BlockCache
from engine.scheduling.pacer import Pacer
from engine.scheduling.scheduler import Scheduler
from engine.step import Runner, Span

log = logging.getLogger("rushlight.engine")


class Load(NamedTuple):
    running: int  # requests, as is `waiting`
    waiting: int
    cache_usage: float  # the share of the blocks that running requests hold
    preemptions: int  # since the start


class Engine:
    """Runs between `with engine:` and its end. Its public members may be used from any thread."""

    def __init__(self, model: Model, runner: Runner, blocks: int, max_batch: int, max_queue: int) -> None:
        self.model = model
        self._runner = runner
        self._scheduler: Scheduler[Choice] = Scheduler(BlockCache(blocks), max_batch)
        self._pacer = Pacer(runner.max_rows - max_batch)
        self._job_of: dict[Choice, Job] = {}
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)

        self._capacity = max_batch + max_queue
        self._changed = threading.Condition()  # guards the three below
        self._jobs: set[Job] = set()
        self._arrivals: list[Job] = []
        self._closed = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and not self._closed

    def load(self) -> Load:
        scheduler = self._scheduler
        with self._changed:
            running = len(self._jobs & set(map(self._job_of.get, scheduler.running.copy())))
            waiting = len(self._jobs) - running
        return Load(running, waiting, scheduler.cache.held / scheduler.cache.size, scheduler.preemptions)

    def submit(self, request: Request, listener: Listener) -> Job:
        """Queue a request, or raise at once. Its events go to `listener`."""
        if len(request.prompt) >= self.model.context:
            raise PromptTooLong(len(request.prompt), self.model.context)
        if not request.prompt or min(request.prompt) < 0 or max(request.prompt) >= self.model.tokenizer.size:
            raise ValueError("a prompt needs at least one token, and only tokens of the vocabulary")
        job = Job(request, listener)
        with self._changed:
            if self._closed:
                raise Unavailable
            if len(self._jobs) >= self._capacity:
                raise QueueFull
            self._jobs.add(job)
            self._arrivals.append(job)
            self._changed.notify()
        return job

    def _serve(self) -> None:
        try:
            with torch.inference_mode():
                while (arrivals := self._await_work()) is not None:
                    self._step(arrivals)
        except Exception:
            log.exception("The engine has stopped")
        finally:
            with self._changed:
                self._closed = True
                left, self._jobs = self._jobs, set()
            for job in left:
                job.emit(Failed("The engine has stopped."))

    def _await_work(self) -> list[Job] | None:
        """Sleep while there is nothing to do. Returns the new jobs, or None once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            arrivals, self._arrivals = self._arrivals, []
            return None if self._closed else arrivals

    def _step(self, arrivals: list[Job]) -> None:
        began = time.perf_counter()
        plan = self._schedule(arrivals)
        if not plan:
            return
        try:
            logits = self._runner.forward([span for _, span in plan])
            self._record([choice for choice, span in plan if span.sampled], logits)
        except Exception:
            # The blocks that this step published may never have been filled.
            self._scheduler.cache.forget()
            self._fail([choice for choice, _ in plan])
        prompt_rows = sum(len(span.tokens) for _, span in plan if len(span.tokens) > span.sampled)
        self._pacer.record(prompt_rows, time.perf_counter() - began)

    def _schedule(self, arrivals: list[Job]) -> list[tuple[Choice, Span]]:
        for job in arrivals:
            for choice in job.create_choices(self.model):
                self._job_of[choice] = job
                self._scheduler.add(choice)
        for job in {job for job in self._job_of.values() if job.cancelled}:
            self._retire(job, job.unfinished)

        streaming = any(choice.pending == 1 for choice in self._scheduler.running)
        plan = self._scheduler.schedule(self._pacer.prompt_rows(streaming))
        for choice, span in plan:
            if not (job := self._job_of[choice]).started:
                job.started = True
                job.emit(Started(time.perf_counter(), cached_tokens=span.start))
        for job in arrivals:
            if not job.started and not job.cancelled:
                job.emit(Queued())
        return plan

    def _record(self, choices: list[Choice], logits: Tensor) -> None:
        """Draw a token for each choice from its row, and tell its listener."""
        ready, draws = [], []
        for row, choice in enumerate(choices):
            try:
                draws.append(choice.prepare(logits, row))
                ready.append(row)
            except Exception:
                self._fail([choice])
        if not ready:
            return
        tokens = self._runner.draw(logits[:, : self.model.tokenizer.size], ready, draws)
        for row, token in zip(ready, tokens, strict=True):
            self._accept(choices[row], token)

    def _accept(self, choice: Choice, token: int) -> None:
        if not (job := self._job_of.get(choice)):
            return
        try:
            output = choice.accept(token)
        except Exception:
            self._fail([choice])
            return
        # Its place is freed first, so that a client that has its reply never finds it still taken.
        if output.finish_reason:
            self._retire(job, [choice])
        job.emit(output)

    def _fail(self, choices: list[Choice]) -> None:
        log.exception("Generation failed")
        for job in {self._job_of[choice] for choice in choices if choice in self._job_of}:
            self._retire(job, job.unfinished)
            job.emit(Failed("Generation failed. The server's log has the cause."))

    def _retire(self, job: Job, choices: list[Choice]) -> None:
        for choice in choices.copy():
            self._scheduler.remove(choice)
            job.unfinished.remove(choice)
            del self._job_of[choice]
        if not job.unfinished:
            with self._changed:
                self._jobs.remove(job)

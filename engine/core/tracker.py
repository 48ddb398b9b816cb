"""Tracks the jobs in the engine: starts their choices, and ends them when they finish, fail or cancel."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from engine.core.choice import Choice
from engine.core.job import Job
from engine.core.scheduler import Scheduler
from engine.errors import BadGrammar
from engine.model import Model
from engine.request import Failed
from engine.sampling.state import SamplingPlan
from engine.sequence import Sequence

log = logging.getLogger("rushlight.engine")


@dataclass
class Progress:
    plan: SamplingPlan
    unstarted: Iterator[int]  # the indices of the choices that are still to come
    active: list[Choice] = field(default_factory=list)


class JobTracker:
    def __init__(self, model: Model, scheduler: Scheduler) -> None:
        self.choices: dict[Sequence, Choice] = {}  # all that are running or waiting
        self._model = model
        self._scheduler = scheduler
        self._jobs: dict[Job, Progress] = {}
        # A request's further choices join the back of the queue as its first ones end, so it starves nobody.
        self._max_active_choices = max(scheduler.max_batch // 2, 1)

    def running_jobs(self) -> set[Job]:
        """May be called from any thread."""
        running = map(self.choices.get, self._scheduler.running.copy())
        return {choice.job for choice in running if choice}

    def add(self, job: Job) -> None:
        request = job.request
        indices = iter(range(len(request.prompts) * request.choices))
        self._jobs[job] = Progress(SamplingPlan(request, self._model), indices)
        self._start_choices(job)

    def finish(self, choice: Choice) -> None:
        self._remove(choice)
        self._start_choices(choice.job)

    def fail(self, job: Job, error: Exception) -> None:
        if job in self._jobs:
            self._end(job)
            job.emit(failure_from(error))

    def drop_cancelled(self) -> None:
        for job in [job for job in self._jobs if job.cancelled]:
            self._end(job)

    def _start_choices(self, job: Job) -> None:
        progress = self._jobs[job]
        for index in islice(progress.unstarted, self._max_active_choices - len(progress.active)):
            choice = Choice(job, index, progress.plan, self._model)
            progress.active.append(choice)
            self.choices[choice.sequence] = choice
            self._scheduler.add(choice.sequence)
        if not progress.active:
            self._end(job)

    def _remove(self, choice: Choice) -> None:
        self._scheduler.finish(choice.sequence)
        self._jobs[choice.job].active.remove(choice)
        del self.choices[choice.sequence]

    def _end(self, job: Job) -> None:
        for choice in self._jobs[job].active.copy():
            self._remove(choice)
        del self._jobs[job]
        job.on_end(job)


def failure_from(error: Exception) -> Failed:
    if isinstance(error, BadGrammar):
        # Some grammars reach llguidance's bound on work only in mid-reply.
        return Failed(f"The schema proved too complex to enforce ({error}). Simplify it.", "grammar")
    log.error("Generation failed", exc_info=error)
    return Failed("Generation failed. The server's log has the cause.")

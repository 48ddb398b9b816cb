"""Tracks the jobs in the engine: starts their choices, and ends them when they finish, fail or cancel."""

import logging
from dataclasses import dataclass, field

import torch

from engine.core.choice import Choice
from engine.core.job import Job
from engine.core.scheduler import Scheduler
from engine.errors import BadGrammar, NonFiniteLogits
from engine.model import Model
from engine.request import Failed
from engine.sampling.state import SamplingPlan
from engine.sequence import Sequence

log = logging.getLogger("rushlight.engine")


@dataclass
class Progress:
    plan: SamplingPlan
    started: int = 0  # choices
    active: list[Choice] = field(default_factory=list)


class JobTracker:
    def __init__(self, models: tuple[Model, ...], scheduler: Scheduler) -> None:
        self.choices: dict[Sequence, Choice] = {}  # all that are running or waiting
        self._models = models
        self._scheduler = scheduler
        self._jobs: dict[Job, Progress] = {}
        # A request's further choices join the back of the queue as its first ones end, so it starves nobody.
        self._max_active_choices = max(scheduler.max_batch // 2, 1)

    def running_jobs(self) -> set[Job]:
        """May be called from any thread."""
        running = map(self.choices.get, self._scheduler.running.copy())
        return {choice.job for choice in running if choice}

    def add(self, job: Job) -> None:
        try:
            self._jobs[job] = Progress(SamplingPlan(job.request, self._models[job.request.adapter]))
            self.start_choices(job)
        except Exception as error:
            self.fail(job, error)

    def finish(self, choice: Choice) -> None:
        """Raises if the choice that takes its place cannot be made."""
        self._remove(choice)
        self.start_choices(choice.job)

    def fail(self, job: Job, error: Exception) -> None:
        self._end(job)
        job.emit(failure_from(error, self._models[job.request.adapter]))
        job.cancel()

    def drop_cancelled(self) -> None:
        for job in [job for job in self._jobs if job.cancelled]:
            self._end(job)

    def start_choices(self, job: Job) -> None:
        """Queue as many more of a job's choices as may be active. A job with none left ends."""
        request, progress = job.request, self._jobs[job]
        total = len(request.prompts) * request.choices
        while progress.started < total and len(progress.active) < self._max_active_choices:
            # A prompt's logprobs come with its first choice's first output, which no sibling may precede.
            is_sibling = progress.started % request.choices > 0
            if is_sibling and any(choice.is_scoring_prompt for choice in progress.active):
                break
            choice = Choice(job, progress.started, progress.plan, self._models[request.adapter])
            progress.started += 1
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
        if job in self._jobs:
            for choice in self._jobs[job].active.copy():
                self._remove(choice)
            del self._jobs[job]
        job.on_end(job)


def failure_from(error: Exception, model: Model) -> Failed:
    if isinstance(error, NonFiniteLogits):
        message = "The model's logits are not finite: they hold NaN or infinity. "
        if model.precision == "float16":
            message += "It probably overflows float16. Serve it with --precision bfloat16 or float32."
        else:
            message += "Its weights may have diverged. Serve an earlier checkpoint."
        log.error(message)
        return Failed(message)
    if isinstance(error, torch.OutOfMemoryError):
        message = (
            "The GPU ran out of memory. Lower --cache-mb or --max-batch, or stop others that use the card."
        )
        log.error("%s %s", message, error)
        return Failed(message)
    if isinstance(error, BadGrammar):
        # Some grammars reach llguidance's bound on work only in mid-reply.
        return Failed(f"The schema proved too complex to enforce ({error}). Simplify it.", "grammar")
    log.error("Generation failed", exc_info=error)
    return Failed("Generation failed. The server's log has the cause.")

"""The engine: one thread that schedules a step, runs it and records its tokens."""

import logging
import threading
import time
from typing import NamedTuple, Self

import torch
from torch import Tensor

from engine.disk.block_files import BlockFiles
from engine.disk.tier import DiskTier
from engine.errors import PromptTooLong, QueueFull, Unavailable
from engine.generation.choice import Choice
from engine.job import Job
from engine.model import Model
from engine.options import EngineOptions
from engine.request import Failed, Listener, Queued, Request, Started
from engine.scheduling.blocks import BlockCache
from engine.scheduling.pacer import Pacer
from engine.scheduling.scheduler import Scheduler
from engine.step import Runner, Span

log = logging.getLogger("rushlight.engine")
DISK_WAIT_SECONDS = 0.05
Plan = list[tuple[Choice, Span]]


class Load(NamedTuple):
    running: int  # requests, as is `waiting`
    waiting: int
    cache_usage: float  # the share of the blocks that running requests hold
    preemptions: int  # since the start


class Turn(NamedTuple):
    """A choice's next token is to be drawn from this row of logits."""

    choice: Choice
    row: int
    draft: list[int]  # the guesses for that token and the next ones, whose rows follow


class Engine:
    """Runs between `with engine:` and its end. Its public members may be used from any thread."""

    def __init__(
        self, model: Model, runner: Runner, blocks: int, options: EngineOptions, files: BlockFiles | None
    ) -> None:
        self.model = model
        self._runner = runner
        cache = BlockCache(blocks, runner.shares_blocks)
        self._disk = disk = DiskTier(files, cache, runner) if files else None
        self._scheduler: Scheduler[Choice] = Scheduler(
            cache, options.max_batch, lambda each: not disk or disk.is_ready(each)
        )
        self._pacer = Pacer(runner.max_rows - options.max_batch)
        self._draft_tokens = options.draft_tokens
        self._job_of: dict[Choice, Job] = {}
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)

        self._capacity = options.max_batch + options.max_queue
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
        if self._disk:
            self._disk.close()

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
        for prompt in request.prompts:
            if len(prompt) + (request.sampling.max_tokens != 0) > self.model.context:
                raise PromptTooLong(len(prompt), self.model.context)
            if not prompt or min(prompt) < 0 or max(prompt) >= self.model.size:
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
            self._changed.wait_for(lambda: self._jobs or self._closed or (self._disk and self._disk.busy))
            arrivals, self._arrivals = self._arrivals, []
            return None if self._closed else arrivals

    def _step(self, arrivals: list[Job]) -> None:
        if self._disk:
            # With nothing to run meanwhile, wait for it rather than spin.
            self._disk.settle(0 if self._scheduler.running or arrivals else DISK_WAIT_SECONDS)
        began = time.perf_counter()
        if not (plan := self._schedule(arrivals)):
            return
        prompt_rows = sum(len(span.tokens) for _, span in plan if len(span.tokens) > 1)
        plan = plan if prompt_rows else self._add_drafts(plan)
        try:
            logits = self._runner.forward([span for _, span in plan])
            turns = first_turns(plan, logits)
            while turns:
                turns = self._record(turns, logits)
        except Exception:
            # The blocks that this step published may never have been filled.
            self._scheduler.cache.forget()
            self._fail([choice for choice, _ in plan])
        if self._disk:
            for choice in self._scheduler.running:
                self._disk.keep_new(choice)
        self._pacer.record(prompt_rows, time.perf_counter() - began)

    def _schedule(self, arrivals: list[Job]) -> Plan:
        for job in arrivals:
            for choice in job.create_choices(self.model):
                self._job_of[choice] = job
                self._scheduler.add(choice)
        for job in {job for job in self._job_of.values() if job.cancelled}:
            self._retire(job, job.unfinished)

        streams = sum(choice.pending == 1 for choice in self._scheduler.running)
        plan = self._scheduler.schedule(self._pacer.prompt_rows(streams))
        for choice, span in plan:
            if choice.leads and choice.index not in (job := self._job_of[choice]).started:
                job.started.add(choice.index)
                job.emit(Started(time.perf_counter(), len(choice.prompt), cached_tokens=span.start))
        for job in arrivals:
            if not job.started and not job.cancelled:
                job.emit(Queued())
        return plan

    def _add_drafts(self, plan: Plan) -> Plan:
        """A token is worth the step's time shared among the batch, so a fuller batch needs surer guesses."""
        least_chance = self._runner.row_cost * len(plan)
        if least_chance >= 1 or not self._draft_tokens or any(choice.pending for choice, _ in plan):
            return plan
        drafts = [choice.draft(self._draft_tokens, least_chance) for choice, _ in plan]
        length = min(map(len, drafts))  # so that no reply is slowed for the sake of another
        return [
            (choice, self._scheduler.extend(choice, span, draft[:length]))
            for (choice, span), draft in zip(plan, drafts, strict=True)
        ]

    def _record(self, turns: list[Turn], logits: Tensor) -> list[Turn]:
        """Draw a token for each turn, and tell its listener. Returns the turns that right guesses earn."""
        ready, draws = [], []
        for turn in turns:
            try:
                draws.append(turn.choice.prepare(logits, turn.row))
                ready.append(turn)
            except Exception:
                self._fail([turn.choice])
        if not ready:
            return []
        rows = [turn.row for turn in ready]
        tokens = self._runner.draw(logits[:, : self.model.size], rows, draws)
        earned = [turn for turn, token in zip(ready, tokens, strict=True) if self._accept(turn, token)]
        return [Turn(choice, row + 1, draft[1:]) for choice, row, draft in earned]

    def _accept(self, turn: Turn, token: int) -> bool:
        """Returns whether the row after this turn's holds the choice's next logits."""
        choice = turn.choice
        if not (job := self._job_of.get(choice)):
            return False
        try:
            output = choice.accept(token, self._runner, turn.row)
        except Exception:
            self._fail([choice])
            return False
        output.accepted = turn.draft[:1] == [token]
        goes_on = output.accepted and not output.finish_reason and not choice.fills_window
        output.rejected = 0 if goes_on else len(turn.draft) - output.accepted
        if goes_on:
            self._scheduler.confirm(choice)
        # Its place is freed first, so that a client that has its reply never finds it still taken.
        if output.finish_reason:
            self._retire(job, [choice])
        elif choice.fills_window:
            self._scheduler.set_aside(choice)
            choice.drop_older_half()
        job.emit(output)
        return goes_on

    def _fail(self, choices: list[Choice]) -> None:
        log.exception("Generation failed")
        for job in {self._job_of[choice] for choice in choices if choice in self._job_of}:
            self._retire(job, job.unfinished)
            job.emit(Failed("Generation failed. The server's log has the cause."))

    def _retire(self, job: Job, choices: list[Choice]) -> None:
        for choice in choices.copy():
            if self._disk:
                self._disk.keep_whole(choice)
            self._scheduler.remove(choice)
            job.unfinished.remove(choice)
            del self._job_of[choice]
        if not job.unfinished:
            with self._changed:
                self._jobs.remove(job)


def first_turns(plan: Plan, logits: Tensor) -> list[Turn]:
    """A span's rows first score its prompt, if asked; then one gives the next token; the rest are drafts."""
    turns, row = [], 0
    for choice, span in plan:
        draft = span.tokens[len(choice.tokens) - span.start :]
        scoring = span.sampled if choice.pending else span.sampled - 1 - len(draft)
        if scoring:
            choice.score(logits[row : row + scoring])
        if not choice.pending:
            turns.append(Turn(choice, row + scoring, draft))
        row += span.sampled
    return turns

"""The loop's step: schedule, run, record."""

import logging
import sys
import time
from typing import NamedTuple

from torch import Tensor

from engine.backends.runner import Runner, Span
from engine.cache.block_files import BlockFiles
from engine.cache.blocks import BlockCache
from engine.cache.disk_tier import DiskTier
from engine.core.choice import Choice
from engine.core.job import Job
from engine.core.pacer import Pacer
from engine.core.scheduler import Scheduler
from engine.errors import BadGrammar
from engine.model import Model
from engine.options import EngineOptions
from engine.request import Failed, Queued, Started

log = logging.getLogger("rushlight.engine")
DISK_WAIT_SECONDS = 0.05
Plan = list[tuple[Choice, Span]]


class Turn(NamedTuple):
    """A choice's next token is to be drawn from this row of logits."""

    choice: Choice
    row: int
    draft: list[int]  # the guesses for that token and the next ones, whose rows follow


class Loop:
    def __init__(
        self, model: Model, runner: Runner, blocks: int, options: EngineOptions, files: BlockFiles | None
    ) -> None:
        self.model, self.runner = model, runner
        cache = BlockCache(blocks, runner.shares_blocks)
        self._disk = disk = DiskTier(files, cache, runner) if files else None
        self.scheduler: Scheduler[Choice] = Scheduler(
            cache, options.max_batch, lambda each: not disk or disk.is_ready(each)
        )
        self._pacer = Pacer(runner.max_rows - options.max_batch)
        self._draft_tokens = options.draft_tokens
        # A request's further choices join the back of the queue as its first ones end, so it starves nobody.
        self._choices_at_once = max(options.max_batch // 2, 1)
        self._job_of: dict[Choice, Job] = {}

    @property
    def awaits_disk(self) -> bool:
        return bool(self._disk and self._disk.busy)

    def running_jobs(self) -> set[Job | None]:
        """May be called from any thread."""
        return set(map(self._job_of.get, self.scheduler.running.copy()))

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def step(self, arrivals: list[Job]) -> None:
        if self._disk:
            # With nothing to run meanwhile, wait for it rather than spin.
            self._disk.settle(0 if self.scheduler.running or arrivals else DISK_WAIT_SECONDS)
        began = time.perf_counter()
        if not (plan := self._schedule(arrivals)):
            return
        prompt_rows = sum(len(span.tokens) for _, span in plan if len(span.tokens) > 1)
        plan = plan if prompt_rows else self._add_drafts(plan)
        try:
            logits = self.runner.forward([span for _, span in plan])
            turns = first_turns(plan, logits)
            while turns:
                turns = self._record(turns, logits)
        except Exception:
            self._recover(plan)
        if self._disk:
            for choice in self.scheduler.running:
                self._disk.keep_new(choice)
        self._pacer.record(prompt_rows, time.perf_counter() - began)

    def _schedule(self, arrivals: list[Job]) -> Plan:
        for job in arrivals:
            self._feed(job)
        for job in {job for job in self._job_of.values() if job.cancelled}:
            self._abandon(job)

        streams = sum(choice.pending == 1 for choice in self.scheduler.running)
        plan = self.scheduler.schedule(self._pacer.prompt_rows(streams))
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
        least_chance = self.runner.row_cost * len(plan)
        if least_chance >= 1 or not self._draft_tokens or any(choice.pending for choice, _ in plan):
            return plan
        drafts = [choice.draft(self._draft_tokens, least_chance) for choice, _ in plan]
        length = min(map(len, drafts))  # so that no reply is slowed for the sake of another
        return [
            (choice, self.scheduler.extend(choice, span, draft[:length]))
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
                self._fail(turn.choice)
        if not ready:
            return []
        rows = [turn.row for turn in ready]
        tokens = self.runner.draw(logits[:, : self.model.size], rows, draws)
        earned = [turn for turn, token in zip(ready, tokens, strict=True) if self._accept(turn, token)]
        return [Turn(choice, row + 1, draft[1:]) for choice, row, draft in earned]

    def _accept(self, turn: Turn, token: int) -> bool:
        """Returns whether the row after this turn's holds the choice's next logits."""
        choice = turn.choice
        if not (job := self._job_of.get(choice)):
            return False
        try:
            output = choice.accept(token, self.runner, turn.row)
        except Exception:
            self._fail(choice)
            return False
        output.accepted = turn.draft[:1] == [token]
        goes_on = output.accepted and not output.finish_reason and not choice.fills_window
        output.rejected = 0 if goes_on else len(turn.draft) - output.accepted
        if goes_on:
            self.scheduler.confirm(choice)
        # Its place is freed first, so that a client that has its reply never finds it still taken.
        if output.finish_reason:
            self._retire(choice)
            self._feed(job)
        elif choice.fills_window:
            self.scheduler.set_aside(choice)
            choice.drop_older_half()
        job.emit(output)
        return goes_on

    def _recover(self, plan: Plan) -> None:
        """Fail the sequences that fail alone, or else the newest. The others are computed again."""
        self.scheduler.cache.forget()  # the blocks that this step published may never have been filled
        plan = [(choice, span) for choice, span in plan if choice in self.scheduler.running]
        faulty = [choice for choice, span in plan if len(plan) > 1 and self._fails_alone(span)]
        for choice in faulty or [choice for choice, _ in plan[-1:]]:
            self._fail(choice)
        for choice in self.scheduler.running[::-1]:
            self.scheduler.set_aside(choice)

    def _fails_alone(self, span: Span) -> bool:
        try:
            self.runner.forward([span])
        except Exception:
            return True
        return False

    def _fail(self, choice: Choice) -> None:
        if job := self._job_of.get(choice):
            self._abandon(job)
            job.emit(failure_from(sys.exception()))

    def _feed(self, job: Job) -> None:
        for choice in job.begin_choices(self.model, self._choices_at_once):
            self._job_of[choice] = job
            self.scheduler.add(choice)
        if not job.active:
            job.on_end(job)

    def _abandon(self, job: Job) -> None:
        for choice in job.active.copy():
            self._retire(choice)
        job.on_end(job)

    def _retire(self, choice: Choice) -> None:
        if self._disk:
            self._disk.keep_whole(choice)
        self.scheduler.remove(choice)
        self._job_of.pop(choice).active.remove(choice)


def failure_from(error: BaseException | None) -> Failed:
    if isinstance(error, BadGrammar):  # some reach their bound on work only in mid-reply
        return Failed(f"The schema proved too complex to enforce ({error}). Simplify it.", "grammar")
    log.error("Generation failed", exc_info=error)
    return Failed("Generation failed. The server's log has the cause.")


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

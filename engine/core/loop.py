"""The engine's step: schedule, run, postprocess."""

import time
from collections.abc import Callable

import torch

from engine.core.choice import Choice
from engine.core.executor import Executor, StepResult
from engine.core.job import Job
from engine.core.pacer import Pacer
from engine.core.scheduler import Scheduler
from engine.core.speculation import Speculator
from engine.core.tracker import JobTracker
from engine.errors import NonFiniteLogits
from engine.model import Model
from engine.request import Queued, Started
from engine.sampling.sampler import BatchEntry
from engine.sampling.state import SampledToken
from engine.sequence import Span

# With nothing to run meanwhile, a step waits this long for blocks from the disk instead of spinning.
DISK_WAIT_SECONDS = 0.05


class Loop:
    def __init__(
        self, models: tuple[Model, ...], executor: Executor, scheduler: Scheduler, speculator: Speculator
    ) -> None:
        self.models = models
        self.scheduler = scheduler
        self.tracker = JobTracker(models, scheduler)
        self.steps = 0
        self._executor = executor
        self._pacer = Pacer(executor.runner.max_rows - scheduler.max_batch)
        self._speculator = speculator

    def run(self, next_arrivals: Callable[[], list[Job] | None]) -> None:
        """Step until `next_arrivals` returns None. It blocks while there is nothing to do."""
        with torch.inference_mode():
            while (arrivals := next_arrivals()) is not None:
                self.step(arrivals)
                self.steps += 1

    def step(self, arrivals: list[Job]) -> None:
        batch = self._schedule(arrivals)
        if batch:
            result = self._run(batch)
            self._postprocess(batch, result)

    def _schedule(self, arrivals: list[Job]) -> list[BatchEntry]:
        has_work = self.scheduler.running or arrivals
        self.scheduler.cache.finish_loading(0 if has_work else DISK_WAIT_SECONDS)
        for job in arrivals:
            self.tracker.add(job)
        self.tracker.drop_cancelled()

        decoding = [sequence for sequence in self.scheduler.running if sequence.is_decoding]
        spans = self.scheduler.schedule(self._pacer.prefill_budget(len(decoding)))
        if len(self.models) > 1:
            # An adapter's rows are sampled together. Only spans of one adapter can depend on each other.
            spans.sort(key=lambda span: span.sequence.adapter)
        choices = [self.tracker.choices[span.sequence] for span in spans]
        announce_prefills(choices, spans)
        self._announce_waits(arrivals)
        is_decode_only = all(len(span.tokens) == 1 and not span.sequence.pending for span in spans)
        if is_decode_only and (drafts := self._speculator.drafts(choices)):
            spans = list(map(self.scheduler.add_draft, spans, drafts))
        return [BatchEntry(span, choice.sampler_state) for span, choice in zip(spans, choices, strict=True)]

    def _announce_waits(self, arrivals: list[Job]) -> None:
        admitted = self.tracker.running_jobs() if arrivals else set()
        for job in arrivals:
            if job not in admitted and not job.cancelled:
                job.emit(Queued())

    def _run(self, batch: list[BatchEntry]) -> StepResult:
        chunks = [
            len(entry.span.tokens) for entry in batch if len(entry.span.tokens) > 1 and not entry.span.draft()
        ]
        began = time.perf_counter()
        result = self._executor.launch(batch).result()
        seconds = time.perf_counter() - began
        self._pacer.record(sum(chunks), seconds)
        if not chunks:
            self._speculator.record_step(seconds)
        return result

    def _postprocess(self, batch: list[BatchEntry], step: StepResult) -> None:
        cache = self.scheduler.cache
        if not step.kv_is_valid:
            cache.reset_prefix_cache()
        for entry, result in zip(batch, step.spans, strict=True):
            span = entry.span
            choice = self.tracker.choices.get(span.sequence)
            if choice is None:
                continue  # another choice of its request has just failed
            try:
                if result.prompt_logprobs:
                    choice.add_prompt_logprobs(result.prompt_logprobs)
                self._append_tokens(choice, result.tokens, span.draft())
            except Exception as error:
                self.tracker.fail(choice.job, error)
                continue
            failure = result.error or choice.error
            if failure and span.sequence in self.tracker.choices:
                if isinstance(failure, NonFiniteLogits):
                    cache.discard(span.sequence)
                self.tracker.fail(choice.job, failure)
        if not step.kv_is_valid:
            for sequence in self.scheduler.running[::-1]:
                self.scheduler.preempt(sequence)
        cache.save_new_blocks(self.scheduler.running)

    def _append_tokens(self, choice: Choice, tokens: list[SampledToken], draft: list[int]) -> None:
        """All of `tokens` but the last equal the draft. A stop string may end the reply before the last."""
        for sampled in tokens:
            output = choice.append(sampled)
            if draft and draft[0] == sampled.token:
                output.accepted = True
                draft = draft[1:]
            goes_on = output.accepted and not output.finish_reason and not choice.fills_window
            if goes_on:
                self.scheduler.accept_draft_token(choice.sequence)
            else:
                output.rejected = len(draft)

            # The place is freed before the event is sent, so that a client's next request finds it free.
            if output.finish_reason:
                self.tracker.finish(choice)
            elif choice.fills_window:
                self.scheduler.preempt(choice.sequence)
                choice.shift_context()
            if output.prompt_logprobs is not None and not output.finish_reason:
                self.tracker.start_choices(choice.job)
            choice.job.emit(output)
            if not goes_on:
                return


def announce_prefills(choices: list[Choice], spans: list[Span]) -> None:
    for choice, span in zip(choices, spans, strict=True):
        if choice.owes_started_event:
            choice.owes_started_event = False
            prompt_tokens = len(span.sequence.tokens)
            choice.job.emit(Started(time.perf_counter(), prompt_tokens, cached_tokens=span.start))

"""The step of an embedder or a reranker. Inputs are packed together, prefilled and pooled; none decodes."""

import time
from array import array
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.backends.runner import Runner
from engine.core.executor import without_locals
from engine.core.job import Job
from engine.core.pacer import Pacer
from engine.core.scheduler import Scheduler
from engine.core.step_loop import StepLoop
from engine.core.tracker import failure_from
from engine.errors import NonFiniteLogits
from engine.model import Model
from engine.models.pooler import Pooler
from engine.request import Output, Started
from engine.sequence import Sequence, Span


@dataclass
class Input:
    job: Job
    index: int  # among the request's prompts
    chunks: list[Tensor] = field(default_factory=list)  # its hidden states so far


@dataclass
class Progress:
    unqueued: list[int]  # indices of prompts, with the next one last
    queued_tokens: int = 0


class PoolingLoop(StepLoop):
    def __init__(self, model: Model, runner: Runner, scheduler: Scheduler, pooler: Pooler) -> None:
        super().__init__((model,), scheduler)
        self._runner = runner
        self._pooler = pooler
        # A decoder's scheduler leaves spans of one token out of its budget.
        self._pacer = Pacer(runner.max_rows - (0 if runner.is_encoder else scheduler.max_batch))
        self._jobs: dict[Job, Progress] = {}
        self._inputs: dict[Sequence, Input] = {}  # all that are running or waiting

    def running_jobs(self) -> set[Job]:
        running = map(self._inputs.get, self.scheduler.running.copy())
        return {each.job for each in running if each}

    def step(self, arrivals: list[Job]) -> None:
        spans = self._schedule(arrivals)
        if not spans:
            return
        began = time.perf_counter()
        self._announce(spans)
        results = self._run(spans)
        self._pacer.record(sum(len(span.tokens) for span in spans), time.perf_counter() - began)
        for span, result in zip(spans, results, strict=True):
            self._postprocess(span, result)

    def _schedule(self, arrivals: list[Job]) -> list[Span]:
        for job in arrivals:
            # Inputs of one length share an attention call on the torch back end.
            lengths = list(map(len, job.request.prompts))
            self._jobs[job] = Progress(sorted(range(len(lengths)), key=lengths.__getitem__))
        for job in list(self._jobs):
            if job.cancelled or not job.request.prompts:
                self._end(job)
            else:
                self._queue_inputs(job)
        # Steps stay short, since another model may be decoding between them.
        return self.scheduler.schedule(self._pacer.prefill_budget(decoding=1))

    def _queue_inputs(self, job: Job) -> None:
        """Only a step's worth is queued, so a short request never waits for the whole of a long one."""
        request, progress = job.request, self._jobs[job]
        while progress.unqueued and progress.queued_tokens < self._runner.max_rows:
            index = progress.unqueued.pop()
            sequence = Sequence(request.prompts[index], owner=request.owner)
            sequence.second_segment = request.second_segments[index] if request.second_segments else 0
            if self._runner.is_encoder or self._pooler.reads_all_rows:
                sequence.score_from = 0
            progress.queued_tokens += len(sequence.tokens)
            self._inputs[sequence] = Input(job, index)
            self.scheduler.add(sequence)

    def _announce(self, spans: list[Span]) -> None:
        tokens: Counter[Job] = Counter()
        for span in spans:
            if not self._inputs[span.sequence].chunks:
                tokens[self._inputs[span.sequence].job] += len(span.sequence.tokens)
        for job, count in tokens.items():
            job.emit(Started(time.perf_counter(), count, cached_tokens=0))

    def _run(self, spans: list[Span]) -> list[Tensor | Exception]:
        """Each span's hidden states. After a failure, the inputs that can start afresh are run alone."""
        try:
            return list(self._runner.forward(spans).cpu().split([span.sampled for span in spans]))
        except torch.AcceleratorError:
            raise  # after a fault in a kernel, every later call on that device fails too
        except Exception as error:
            failure = without_locals(error)
        results: list[Tensor | Exception] = []
        for span in spans:
            [result] = self._run([span]) if len(spans) > 1 and span.start == 0 else [failure]
            results.append(result.clone() if isinstance(result, Tensor) else result)
        return results

    def _postprocess(self, span: Span, result: Tensor | Exception) -> None:
        sequence = span.sequence
        if not (own := self._inputs.get(sequence)):
            return  # another input of its job has failed
        try:
            if isinstance(result, Exception):
                raise result
            if sequence.pending:
                own.chunks.append(result.clone())  # the runner's rows last only until the next step
                if sequence.score_from is not None:
                    sequence.score_from = sum(map(len, own.chunks))
            else:
                self._finish(sequence, torch.cat([*own.chunks, result]))
        except Exception as error:
            self._end(own.job)
            own.job.emit(failure_from(error, self.models[0]))

    def _finish(self, sequence: Sequence, rows: Tensor) -> None:
        job, index = self._inputs[sequence].job, self._inputs[sequence].index
        vector = self._pooler(rows, job.request.dimensions)
        if not vector.isfinite().all():
            raise NonFiniteLogits
        self._remove(sequence)
        if not self._jobs[job].queued_tokens and not self._jobs[job].unqueued:
            self._end(job)
        floats = array("f", vector.numpy().tobytes())
        job.emit(Output(index, time.perf_counter(), None, "", (), "stop", vector=floats))

    def _remove(self, sequence: Sequence) -> None:
        self._jobs[self._inputs.pop(sequence).job].queued_tokens -= len(sequence.tokens)
        self.scheduler.finish(sequence)

    def _end(self, job: Job) -> None:
        for sequence in [sequence for sequence, each in self._inputs.items() if each.job is job]:
            self._remove(sequence)
        del self._jobs[job]
        job.on_end(job)

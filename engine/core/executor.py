"""Runs one batch through the model and the sampler, and finds out whose fault a failure was."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from engine.backends.runner import Runner
from engine.model import Model
from engine.sampling.sampler import BatchEntry, Sampler, SpanResult
from engine.sequence import Span


class StepResult(NamedTuple):
    spans: list[SpanResult]  # one for each entry of the batch
    kv_is_valid: bool  # if not, the blocks that the step was to fill may hold anything


class Executor:
    def __init__(self, models: tuple[Model, ...], runner: Runner) -> None:
        self.runner = runner
        self._models = models
        self._samplers = [Sampler(model, runner) for model in models]

    def launch(self, batch: list[BatchEntry]) -> "LaunchedStep":
        """Start the forward pass. On a GPU, it may still be running when this returns."""
        try:
            return LaunchedStep(self, batch, self.runner.forward([entry.span for entry in batch]))
        except Exception as error:
            return LaunchedStep(self, batch, error)

    def sample(self, logits: Tensor, batch: list[BatchEntry], results: list[SpanResult]) -> None:
        """An adapter may have a vocabulary of its own, so each samples its own rows and columns."""
        if len(self._samplers) == 1:
            self._samplers[0].sample(logits, batch, results)
            return
        first_entry = first_row = 0
        for adapter, group in groupby(batch, key=lambda entry: entry.span.sequence.adapter):
            entries = list(group)
            end_entry = first_entry + len(entries)
            end_row = first_row + sum(entry.span.sampled for entry in entries)
            own_logits = logits[first_row:end_row, : self._models[adapter].size]
            self._samplers[adapter].sample(own_logits, entries, results[first_entry:end_entry])
            first_entry, first_row = end_entry, end_row


@dataclass(slots=True)
class LaunchedStep:
    executor: Executor
    batch: list[BatchEntry]
    logits: Tensor | Exception

    def result(self) -> StepResult:
        """Wait for the step's sampled tokens. A failure is reported in the result, not raised."""
        results = [SpanResult() for _ in self.batch]
        if isinstance(self.logits, Exception):
            return self._blame(self.logits, results)
        try:
            self.executor.sample(self.logits, self.batch, results)
        except Exception as error:
            return self._blame(error, results)
        return StepResult(results, kv_is_valid=True)

    def _blame(self, error: Exception, results: list[SpanResult]) -> StepResult:
        """Fail the sequences that also fail when run alone. If none does, fail the last."""
        if len(self.batch) > 1:
            for entry, result in zip(self.batch, results, strict=True):
                result.error = result.error or self._error_when_alone(entry.span)
        if not any(result.error for result in results):
            results[-1].error = error
        return StepResult(results, kv_is_valid=False)

    def _error_when_alone(self, span: Span) -> Exception | None:
        try:
            self.executor.runner.forward([span])
        except Exception as error:
            return error
        return None

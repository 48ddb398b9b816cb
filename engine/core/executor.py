"""Runs one batch through the model and the sampler, and finds out whose fault a failure was."""

import time
import traceback
from itertools import groupby

import torch
from torch import Tensor

from engine.backends.runner import Runner
from engine.batch import Batch
from engine.model import Model
from engine.sampling.sampler import BatchEntry, Sampler
from engine.sequence import Span


class LaunchedStep:
    """A batch on its way through the model. On a GPU, only `wait` waits for the device.

    A failure is reported in the entries, not raised.
    """

    def __init__(self, models: tuple[Model, ...], runner: Runner, batch: list[BatchEntry]) -> None:
        """Launches the forward pass."""
        self.batch = batch
        self.launched_at = time.perf_counter()
        # If it is set, the blocks that the step was to fill may hold anything.
        self.error: Exception | None = None
        self._models = models
        self._runner = runner
        self._samplers: list[Sampler] = []
        try:
            self._logits = runner.forward(Batch([entry.span for entry in batch]))
        except Exception as error:
            self.error = without_locals(error)

    def launch_sampling(self) -> None:
        """Call this once the tokens of the step before are known, since penalties and grammars need them."""
        if self.error or not len(self._logits):
            return
        try:
            self._samplers = [Sampler(self._runner, *part) for part in self._by_model()]
        except Exception as error:
            self.error = without_locals(error)

    def feed_back(self) -> list[BatchEntry]:
        """Hand the runner the sampled tokens, still on its device. Returns their entries, in order."""
        rounds = [sampler.launched for sampler in self._samplers if sampler.launched]
        if rounds:
            tokens = [each.tokens for each in rounds]
            self._runner.feed_back(tokens[0] if len(tokens) == 1 else torch.cat(tokens))
        return [row.entry for each in rounds for row in each.rows]

    def wait(self) -> None:
        """Fill in the entries."""
        try:
            for sampler in self._samplers:
                sampler.collect()
        except Exception as error:
            self.error = without_locals(error)
        if self.error:
            self._blame(self.error)

    def _by_model(self) -> list[tuple[Model, Tensor, list[BatchEntry]]]:
        """An adapter may have a vocabulary of its own, so each samples its own rows and columns."""
        if len(self._models) == 1:
            return [(self._models[0], self._logits, self.batch)]
        parts, first_row = [], 0
        for model_index, group in groupby(self.batch, key=lambda entry: entry.span.sequence.model_index):
            model, entries = self._models[model_index], list(group)
            end_row = first_row + sum(entry.span.num_sampled for entry in entries)
            parts.append((model, self._logits[first_row:end_row, : model.vocab_size], entries))
            first_row = end_row
        return parts

    def _blame(self, error: Exception) -> None:
        """Fail the sequences that also fail when run alone. If none does, fail the last."""
        if isinstance(error, torch.AcceleratorError):
            raise error  # after a fault in a kernel, every later call on that device fails too
        suspects = [entry for entry in self.batch if not entry.is_dropped]
        if len(self.batch) > 1:
            for entry in suspects:
                entry.error = entry.error or self._error_when_alone(entry.span)
        if suspects and not any(entry.error for entry in suspects):
            suspects[-1].error = error

    def _error_when_alone(self, span: Span) -> Exception | None:
        try:
            self._runner.forward(Batch([span]))
        except Exception as error:
            return without_locals(error)
        return None


def without_locals(error: Exception) -> Exception:
    """A traceback keeps the failed step's tensors, and each retry would then run out of memory too."""
    traceback.clear_frames(error.__traceback__)
    return error

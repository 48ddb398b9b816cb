"""Runs a user's own `nn.Module`. It has no KV cache, so every token costs a pass over the whole sequence."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engine.backends.runner import Runner, SampleParams, SerialPasses
from engine.backends.torch.sampling import sample
from engine.batch import Batch
from engine.errors import LoadError
from engine.sequence import Sequence

MAX_PREFILL_TOKENS = 256
# While torch exports a class, it patches every module in the process. So no other may be called meanwhile.
MODULE_CALLS = threading.Lock()


class ModuleRunner(Runner):
    def __init__(self, module: nn.Module, device: torch.device, max_batch: int) -> None:
        self.max_rows = MAX_PREFILL_TOKENS + max_batch
        self._module = module
        self._device = device
        # A trial call shows whether the class returns every position's logits, or only the last one's.
        trial = self._predict(Sequence([0, 0]), length=2, rows=2)
        self.vocab_size = trial.shape[1]
        self._returns_all_positions = len(trial) == 2
        max_sampled = MAX_PREFILL_TOKENS if self._returns_all_positions else 1
        self.serial = SerialPasses(max_sampled, has_free_prefill=True)

    def forward(self, batch: Batch) -> Tensor:
        logits = [torch.empty(0, self.vocab_size, device=self._device)]
        for span in batch:
            if not span.sampled:
                continue  # with no cache to fill, a prefill chunk has nothing to do
            if self._returns_all_positions:
                logits.append(self._predict(span.sequence, span.end, span.sampled))
            else:
                lengths = range(span.end - span.sampled + 1, span.end + 1)
                logits += [self._predict(span.sequence, length, rows=1) for length in lengths]
        return torch.cat([rows.float() for rows in logits])

    def sample(self, logits: Tensor, rows: list[int], params: list[SampleParams]) -> Tensor:
        return sample(logits, rows, params)

    def _predict(self, sequence: Sequence, length: int, rows: int) -> Tensor:
        """Run the first `length` tokens. Returns the logits of up to `rows` last positions."""
        output = self._call(torch.tensor(sequence.tokens[:length]))
        return logits_in(output, length)[-rows:]

    @torch.inference_mode()
    def _call(self, ids: Tensor) -> Any:
        try:
            with MODULE_CALLS:
                return self._module(ids[None].to(self._device))
        except SystemExit as error:  # it would end the engine's thread
            raise RuntimeError(f"the class called exit({error.code!r})") from error


def logits_in(output: Any, length: int) -> Tensor:
    """The logits among what `forward` returned, as [positions or 1, vocabulary]."""
    logits = tensor_in(output, 0, ("logits", "token_logits"))
    if logits is None or not logits.is_floating_point() or logits.shape[:-1].numel() not in (1, length):
        raise LoadError("The class's forward must return logits, or a tuple that starts with them.")
    return logits.reshape(-1, logits.shape[-1])


def tensor_in(output: Any, index: int, names: tuple[str, ...]) -> Tensor | None:
    """A tensor among what `forward` returned, found by its name or else by its index."""
    if isinstance(output, Mapping):
        by_name = [output.get(name) for name in names]
    else:
        by_name = [getattr(output, name, None) for name in names]
    items = output if isinstance(output, tuple | list) else [output]
    candidates = [*by_name, *items[index : index + 1]]
    return next((each for each in candidates if isinstance(each, Tensor)), None)

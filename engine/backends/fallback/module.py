"""Runs a user's own `nn.Module`, which has no cache: it reads a whole sequence for every token."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.audio import Codes
from engine.backends.runner import Draw, History, Runner, Span
from engine.backends.torch import sampling as torch_draw
from engine.errors import LoadError

PROMPT_ROWS = 256


class Prediction(NamedTuple):
    """For every position, or only for the last."""

    logits: Tensor  # [positions, vocabulary]
    frames: Tensor | None  # codes, [positions, codebooks], or their logits, [positions, codebooks, size]


class ModuleRunner(Runner):
    shares_blocks = False
    block_bytes = 1

    def __init__(self, module: nn.Module, device: torch.device, codes: Codes | None, max_batch: int) -> None:
        self._module, self.device = module, device
        self._codebooks = codes.codebooks if codes else 0
        self.max_rows = PROMPT_ROWS + max_batch
        self._frames: list[Tensor] = []
        trial = self._predict(History([0, 0]), 2)
        self.vocab_size = trial.logits.shape[1]
        self._all_positions = len(trial.logits) == 2 and (trial.frames is None or len(trial.frames) == 2)
        if codes and trial.frames is not None:
            codes.check(trial.frames[-1])

    def forward(self, spans: Sequence[Span]) -> Tensor:
        logits, self._frames = [torch.empty(0, self.vocab_size, device=self.device)], []
        for span in (span for span in spans if span.sampled):
            end = span.start + len(span.tokens)
            calls = (
                [(end, span.sampled)]
                if self._all_positions
                else [(end - i, 1) for i in range(span.sampled)][::-1]
            )
            for length, rows in calls:
                prediction = self._predict(span.history, length)
                logits.append(prediction.logits[-rows:].float())
                self._frames += [] if prediction.frames is None else prediction.frames[-rows:].unbind()
        return torch.cat(logits)

    def frame(self, row: int) -> Tensor:
        return self._frames[row]

    def draw(self, logits: Tensor, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return torch_draw.draw(logits, rows, draws)

    def _predict(self, history: History, length: int) -> Prediction:
        ids = torch.tensor(history.tokens[:length])
        if self._codebooks:
            silence = [0] * self._codebooks
            ids = torch.cat(
                [ids[None], torch.tensor([history.frames.get(at, silence) for at in range(length)]).T]
            )
        with torch.inference_mode():
            output = self._module(ids[None].to(self.device))

        logits = part_of(output, 0, ("logits", "token_logits"))
        if logits is None or not logits.is_floating_point() or logits.shape[:-1].numel() not in (1, length):
            raise LoadError("The class's forward must return logits, or a tuple that starts with them.")
        logits = logits.reshape(-1, logits.shape[-1])
        if not self._codebooks:
            return Prediction(logits, None)
        frames = part_of(output, 1, ("codes", "codebook_logits"))
        if (
            frames is None
            or frames.dim() < 2
            or frames.shape[-1 - frames.is_floating_point()] != self._codebooks
        ):
            raise LoadError(
                f"The class's forward must return a frame of {self._codebooks} codes after its logits."
            )
        return Prediction(logits, frames.reshape(-1, *frames.shape[-1 - frames.is_floating_point() :]))


def part_of(output: Any, index: int, names: tuple[str, ...]) -> Tensor | None:
    """A tensor among what `forward` returned, by its name or else by its place."""
    named = [
        output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names
    ]
    placed = (output if isinstance(output, tuple | list) else [output])[index : index + 1]
    return next((each for each in (*named, *placed) if isinstance(each, Tensor)), None)

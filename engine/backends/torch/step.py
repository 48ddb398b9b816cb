"""A step's indices, built on the host once and shared by all layers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.transfer import upload
from engine.sequence import BLOCK_TOKENS, Span


class StepPart(NamedTuple):
    rows: Tensor  # their places in the whole step
    step: "StepLayout"


class StepLayout:
    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.spans: list[tuple[int, Span]] = []  # each with its first row
        tokens, positions, sampled = (list[int]() for _ in range(3))
        for span in spans:
            self.spans.append((len(tokens), span))
            tokens += span.tokens
            positions += range(span.start, span.end)
            sampled += range(len(tokens) - span.sampled, len(tokens))
        self.tokens, self.positions = self.indices([tokens, positions]).unbind()
        self.sampled = self.indices(sampled)
        self._slots: dict[bool, Tensor] = {}
        self._parts: dict[tuple[int, ...], StepPart | None] = {}

    def indices(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return self.to_device(torch.tensor(values, dtype=torch.long))

    def to_device(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device)

    def of_spans(self, spans: Sequence[Span]) -> "StepLayout":
        return StepLayout(spans, self.device, self.dtype)

    def slots(self, is_sliding: bool) -> Tensor:
        """Where each row's key and value are stored."""
        if is_sliding not in self._slots:
            slots = [
                block_table(span, is_sliding)[position // BLOCK_TOKENS] * BLOCK_TOKENS
                + position % BLOCK_TOKENS
                for _, span in self.spans
                for position in range(span.start, span.end)
            ]
            self._slots[is_sliding] = self.indices(slots)
        return self._slots[is_sliding]

    def previous_tokens(self) -> Tensor:
        """The token before each row's, or `NO_TOKEN`."""
        shifted = [[span.previous_token, *span.tokens[:-1]] for _, span in self.spans]
        return self.indices([token for tokens in shifted for token in tokens])

    def segments(self) -> Tensor:
        """Each row's token type in an encoder: 1 in the second text of a pair, and otherwise 0."""
        types = [
            int(0 < span.sequence.second_segment <= position)
            for _, span in self.spans
            for position in range(span.start, span.end)
        ]
        return self.indices(types)

    def part_of(self, adapters: tuple[int, ...]) -> StepPart | None:
        """The rows of these adapters' sequences, if the step has any."""
        if adapters not in self._parts:
            own = [(first, span) for first, span in self.spans if span.sequence.adapter in adapters]
            self._parts[adapters] = None
            if own:
                rows = [first + offset for first, span in own for offset in range(len(span.tokens))]
                step = self.of_spans([span for _, span in own])
                self._parts[adapters] = StepPart(self.indices(rows), step)
        return self._parts[adapters]

    def sampled_only(self) -> "StepLayout":
        spans = [
            span._replace(tokens=span.tokens[-span.sampled :], start=span.end - span.sampled)
            for _, span in self.spans
            if span.sampled
        ]
        return self.of_spans(spans)


def block_table(span: Span, is_sliding: bool) -> list[int]:
    return span.window_blocks if is_sliding else span.blocks

"""Edits a batch of logits in place, with a few tensor operations however many rows there are."""

import math
from collections.abc import Mapping, Sequence

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.backends.transfer import upload
from engine.sampling.penalties import TokenValues
from engine.sampling.state import LogitEdits


def apply_edits(logits: Tensor, edits: Mapping[int, LogitEdits]) -> None:
    """`logits` is [rows, vocabulary], and `edits` is keyed by row."""
    repeated = {row: edit.repetition_penalties for row, edit in edits.items() if edit.repetition_penalties}
    if repeated:
        rows, tokens, penalties = as_coordinates(repeated, logits.device)
        scores = logits[rows, tokens]
        logits[rows, tokens] = torch.where(scores > 0, scores / penalties, scores * penalties)

    add(logits, {row: edit.bias for row, edit in edits.items() if edit.bias})
    add(logits, {row: edit.shifts for row, edit in edits.items() if edit.shifts})
    mask(logits, {row: edit.banned for row, edit in edits.items() if edit.banned is not None})


def add(logits: Tensor, addends: Mapping[int, TokenValues]) -> None:
    if addends:
        rows, tokens, values = as_coordinates(addends, logits.device)
        logits[rows, tokens] += values


def mask(logits: Tensor, banned: Mapping[int, NDArray[numpy.bool_]]) -> None:
    if banned:
        rows = upload(list(banned), logits.device)
        masks = upload(numpy.stack(list(banned.values())), logits.device)
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(masks, -math.inf))


def ban_tokens(logits: Tensor, rows: list[int], tokens: Sequence[int]) -> None:
    own_rows, own_tokens = upload(rows, logits.device), upload(list(tokens), logits.device)
    logits[own_rows[:, None], own_tokens] = logits.new_full((), -math.inf)


def as_coordinates(by_row: Mapping[int, TokenValues], device: torch.device) -> list[Tensor]:
    """The row, the token and the value of every entry, as three flat tensors."""
    entries = by_row.values()
    rows = numpy.repeat(list(by_row), [len(entry.tokens) for entry in entries])
    tokens = numpy.concatenate([entry.tokens for entry in entries])
    values = numpy.concatenate([entry.values for entry in entries])
    return [upload(column, device) for column in (rows, tokens, values)]

"""Follows attention scores from the product of queries and keys, through masks, to the softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from engine.loading.user.tracing.values import (
    LONGEST_MASK,
    MASK_TOO_LARGE,
    SHORT,
    Fixed,
    Tagged,
    Untraceable,
    positions_of_vectors,
)
from engine.models.traced.graph import Columns

# Classes hide a key with -inf, with the lowest float or with a large negative number. GPT-2's is this one.
HIDING = -1e4
UNKNOWN_STEP = "it does something to attention scores other than scale, cap, mask and softmax"

# A softmax may be written out, with the row's peak taken off and a division by the total.
Stage = Literal["scores", "peak", "exponentials", "total", "weights"]


@dataclass(frozen=True)
class Head:
    """score = scale × query · key + bias, or with a cap, cap × tanh(scale × query · key) + bias"""

    queries: Columns
    keys: Columns
    scale: float = 1.0
    cap: float | None = None
    # By how far the key lies behind the query, from 1 - length to length - 1. It is -inf where hidden.
    bias: Tensor | None = None

    def times(self, factor: float) -> "Head":
        if self.bias is not None:
            if factor <= 0:
                raise Untraceable(UNKNOWN_STEP)
            return replace(replace(self, bias=None).times(factor), bias=self.bias * factor)
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)

    def plus(self, bias: Tensor) -> "Head":
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def capped(self) -> "Head":
        if self.bias is not None or self.cap is not None:
            raise Untraceable(UNKNOWN_STEP)
        return replace(self, cap=1.0)

    def swapped(self) -> "Head":
        bias = None if self.bias is None else self.bias.flip(0)
        return replace(self, queries=self.keys, keys=self.queries, bias=bias)


@dataclass(frozen=True)
class Scores:
    """Each element's tag says which head it belongs to, and the positions of its query and its key."""

    tags: Tensor
    heads: tuple[Head, ...]
    stage: Stage = "scores"

    @classmethod
    def of(cls, left: Tagged, right: Tagged) -> "Scores":
        """Each is [batch, vectors, width]. The left ones count as queries, until a softmax says otherwise."""
        queries, query_ids = left.columns.flatten(0, 1).unique(dim=0, return_inverse=True)
        keys, key_ids = right.columns.flatten(0, 1).unique(dim=0, return_inverse=True)
        batch = len(left.tags)
        pairs = query_ids.view(batch, -1, 1) * len(keys) + key_ids.view(batch, 1, -1)
        distinct_pairs, head_ids = pairs.unique(return_inverse=True)
        heads = tuple(Head(queries[pair // len(keys)], keys[pair % len(keys)]) for pair in distinct_pairs)
        return cls(tag(head_ids, positions_of_vectors(left), positions_of_vectors(right).mT), heads)

    @property
    def head_ids(self) -> Tensor:
        return self.tags // SHORT**2

    @property
    def query_positions(self) -> Tensor:
        return self.tags // SHORT % SHORT

    @property
    def key_positions(self) -> Tensor:
        return self.tags % SHORT

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Scores":
        return replace(self, tags=move(self.tags).contiguous())

    def at_stage(self, *stages: Stage) -> "Scores":
        if self.stage not in stages:
            raise Untraceable(UNKNOWN_STEP)
        return self

    def capped(self) -> "Scores":
        return replace(self, heads=tuple(head.capped() for head in self.at_stage("scores").heads))

    def exponentials(self) -> "Scores":
        return replace(self.at_stage("scores"), stage="exponentials")

    def times(self, factor: Fixed, length: int) -> "Scores":
        """The factor may differ from head to head."""
        table, positions, entries = factor.time_axes(length)
        if positions:
            raise Untraceable("it multiplies attention scores by a table of positions")
        factor.at_any_length()
        return self._each_head(entries, lambda head, entry: head.times(table[entry].item()))

    def plus(self, term: Fixed, length: int) -> "Scores":
        """Add a mask or a bias."""
        if length > LONGEST_MASK:
            raise Untraceable(MASK_TOO_LARGE)
        table, positions, entries = term.time_axes(length)
        roles = [self._role_of(each) for each in positions]
        if len(set(roles)) < len(roles):
            raise Untraceable(UNKNOWN_STEP)
        for missing in {"query", "key"} - set(roles):
            table, roles = table[None], [missing, *roles]
        by_query_and_key = table if roles[0] == "query" else table.transpose(0, 1)
        bias_of = cache(lambda entry: by_distance(by_query_and_key[..., entry].expand(length, length)))
        return self._each_head(entries, lambda head, entry: head.plus(bias_of(entry)))

    def over_keys(self, dim: int) -> "Scores":
        """The same scores, with the keys being whichever side runs along this dimension."""
        swapped_tags = tag(self.head_ids, self.key_positions, self.query_positions)
        swapped = replace(self, tags=swapped_tags, heads=tuple(head.swapped() for head in self.heads))
        for scores in (self, swapped):
            if scores.has_keys_along(dim):
                return scores
        raise Untraceable("its softmax does not run over the keys of one head")

    def has_keys_along(self, dim: int) -> bool:
        rows = self.tags.movedim(dim, -1)
        whole_rows = rows[..., :1] // SHORT * SHORT + torch.arange(SHORT)
        return rows.equal(whole_rows)

    def softmax(self, dim: int) -> "Scores":
        return replace(self.at_stage("scores").over_keys(dim), stage="weights")

    def reduced(self, dim: int, keepdim: bool, stage: Stage) -> "Scores":
        """Each row's peak or total. It keeps the tags of the row's first key."""
        self.at_stage("scores" if stage == "peak" else "exponentials")
        if not self.has_keys_along(dim):
            raise Untraceable(UNKNOWN_STEP)
        first = self.tags.narrow(dim, 0, 1)
        return replace(self, tags=first if keepdim else first.squeeze(dim), stage=stage)

    def less_peak(self, peak: "Scores") -> "Scores":
        """A softmax is the same whatever is taken off a whole row."""
        return self.at_stage("scores")._with_own(peak.at_stage("peak"))

    def over_total(self, total: "Scores") -> "Scores":
        return replace(self.at_stage("exponentials")._with_own(total.at_stage("total")), stage="weights")

    def _with_own(self, statistic: "Scores") -> "Scores":
        if statistic.heads is not self.heads or (statistic.tags // SHORT != self.tags // SHORT).any():
            raise Untraceable(UNKNOWN_STEP)
        return self

    def _role_of(self, positions: Tensor) -> str:
        if (positions == self.query_positions).all():
            return "query"
        if (positions == self.key_positions).all():
            return "key"
        raise Untraceable(UNKNOWN_STEP)

    def _each_head(self, entries: Tensor, change: Callable[[Head, int], Head]) -> "Scores":
        """Change each head by its entry of a fixed tensor. A head that meets several becomes several."""
        count = entries.numel()
        pairs, head_ids = (self.at_stage("scores").head_ids * count + entries).unique(return_inverse=True)
        heads = tuple(change(self.heads[pair // count], pair % count) for pair in pairs.tolist())
        return Scores(tag(head_ids, self.query_positions, self.key_positions), heads)


def tag(head_ids: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    return (head_ids * SHORT + query_positions) * SHORT + key_positions


def by_distance(term: Tensor) -> Tensor:
    """A term of [queries, keys] as a function of their distance, which it must be."""
    term = term.masked_fill(term <= HIDING, -math.inf)
    if not term.diagonal().isfinite().all():
        raise Untraceable("its mask hides a token from itself")
    # What a whole row has in common cancels in the softmax. ALiBi is often written with the keys alone.
    term -= term.diagonal().clone()[:, None]
    later, earlier = term[1:, 1:], term[:-1, :-1]
    if not later.equal(earlier) and not torch.allclose(later, earlier, atol=2e-3):
        raise Untraceable("its mask or bias is not a function of the distance between tokens")
    return torch.cat([term[0, 1:].flip(0), term[:, 0]])


def hiding(is_hidden: Fixed) -> Fixed:
    """A boolean mask as a term to add."""
    return is_hidden.moved(lambda hidden: torch.where(hidden, -math.inf, 0.0))

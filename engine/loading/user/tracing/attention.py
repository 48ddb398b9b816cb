"""Cuts the graph at causal attention, where the softmax's weights meet the values."""

import math

import torch
from torch import Tensor

from engine.loading.user.tracing.rows import RowBuilder
from engine.loading.user.tracing.scores import UNKNOWN_STEP, Head, Scores, hiding
from engine.loading.user.tracing.values import SHORT, Fixed, Tagged, Untraceable
from engine.models.traced.graph import TOKEN_COLUMN, Attention, Columns

# ALiBi needs the key's position in the cache. As digits of this base, it is exact even in bfloat16.
POSITION_BASE = 32
POSITION_DIGITS = 4


class AttentionBuilder:
    def __init__(self, rows: RowBuilder) -> None:
        self._graph = rows.graph
        self._length = rows.length
        self._zero = self._graph.constant(torch.zeros(1))

    def fused(
        self,
        queries: Tagged,
        keys: Tagged,
        values: Tagged,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tagged:
        """Takes the arguments of `scaled_dot_product_attention`."""
        if not all(isinstance(each, Tagged) for each in (queries, keys, values)):
            raise Untraceable("it attends to something other than the tokens")
        if dropout_p:
            raise Untraceable("its attention has dropout even in eval mode")
        *batch, rows, width = queries.tags.shape

        def by_head(tags: Tensor) -> Tensor:
            if enable_gqa:
                tags = tags.repeat_interleave(batch[-1] // tags.shape[-3], dim=-3)
            return tags.expand(*batch, -1, -1).reshape(-1, *tags.shape[-2:])

        scores = Scores.of(queries.moved(by_head), keys.moved(by_head))
        scores = scores.moved(lambda tags: tags.view(*batch, rows, -1))
        scores = scores.times(Fixed.of(width**-0.5 if scale is None else scale), self._length)
        if isinstance(attn_mask, Fixed):
            is_boolean = attn_mask.short.dtype == torch.bool
            term = hiding(attn_mask.moved(torch.logical_not)) if is_boolean else attn_mask
            scores = scores.plus(term, self._length)
        elif attn_mask is not None:
            raise Untraceable("its attention mask depends on the tokens")
        if is_causal:
            scores = self._with_causal_mask(scores)
        weights = scores.softmax(-1).moved(lambda tags: tags.reshape(-1, *tags.shape[-2:]))
        return self.attend(weights, values.moved(by_head)).moved(lambda tags: tags.view(*batch, rows, -1))

    def attend(self, weights: Scores, values: Tagged) -> Tagged:
        """The product of [batch, queries, keys] and [batch, keys, width]."""
        is_in_order = values.tags.shape[1] == SHORT and (values.positions.mT == torch.arange(SHORT)).all()
        columns = values.columns
        if not is_in_order or (columns != columns[:, :1]).any() or (columns == TOKEN_COLUMN).any():
            raise Untraceable("its attention weights are not applied to one value for each key")
        if not weights.at_stage("weights").has_keys_along(-1):
            raise Untraceable(UNKNOWN_STEP)

        head_ids = weights.head_ids[..., 0]
        outputs = torch.empty(*head_ids.shape, columns.shape[2], dtype=torch.long)
        for batch, own_ids in enumerate(head_ids):
            for head in own_ids.unique().tolist():
                outputs[batch, own_ids == head] = self._add_head(weights.heads[head], columns[batch, 0])
        return Tagged.of(outputs, weights.query_positions[..., :1])

    def _with_causal_mask(self, scores: Scores) -> Scores:
        # The fused call's mask goes by indices, which are the positions only if both sides are whole.
        if scores.tags.shape[-2] != SHORT or (scores.query_positions.mT != torch.arange(SHORT)).any():
            raise Untraceable(UNKNOWN_STEP)
        mask = torch.cat([torch.full((self._length - 1,), -math.inf), torch.zeros(self._length)])
        return Scores(scores.tags, tuple(head.plus(mask) for head in scores.heads))

    def _add_head(self, head: Head, values: Columns) -> Columns:
        window, slope = window_and_slope(head.bias, self._length)
        queries, keys = head.queries, head.keys
        if slope:
            if head.cap:
                raise Untraceable("its attention has both a cap and a bias")
            # -slope × (query - key) is slope × key, up to what a row has in common. Extra columns add that.
            places = POSITION_BASE ** torch.arange(POSITION_DIGITS)
            digits = torch.arange(self._length)[:, None] // places % POSITION_BASE
            queries = torch.cat([queries, self._graph.constant(places * (slope / head.scale))])
            keys = torch.cat([keys, self._graph.lookup(digits.float(), "position")])
        # The cache holds keys and values of one width.
        width = max(len(keys), len(values))
        padded = [torch.cat([each, self._zero.expand(width - len(each))]) for each in (queries, keys, values)]
        cap = head.cap or 1.0
        attention = Attention(width, head.scale * cap, head.cap and abs(cap), window)
        return self._graph.add(attention, *padded, width=width)[: len(values)]


def window_and_slope(bias: Tensor | None, length: int) -> tuple[int | None, float]:
    """How many keys a query sees, if not all, and what a score loses with each token of distance."""
    if bias is None or bias[: length - 1].isfinite().any():
        raise Untraceable("its attention is not causal")
    behind = bias[length - 1 :]
    window = int(behind.isfinite().sum())
    slope = -behind[window - 1].item() / max(window - 1, 1)
    if not math.isfinite(slope) or not behind[:window].isfinite().all():
        raise Untraceable("its mask has gaps")
    if not torch.allclose(behind[:window], -slope * torch.arange(window), atol=2e-3):
        raise Untraceable("its attention has a bias that is not linear in the distance")
    return (window if window < length else None), slope

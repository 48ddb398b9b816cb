"""Paged attention in torch: one fused call for each group of similar spans, with no host syncs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.sequence import BLOCK_TOKENS, Span, blocks_for

# Shorter contexts than this are padded together.
SHORTEST_BUCKET = 128


@dataclass(frozen=True)
class Group:
    """Spans with equally many rows and contexts of similar length, padded to the longest."""

    rows: Tensor  # [spans, rows of a span]
    slots: Tensor  # [spans, context], where each position's key and value are stored
    mask: Tensor  # [spans, 1, rows of a span, context], added to the scores


class StepLayout:
    """A step's indices, built on the host once and shared by all layers."""

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._spans: list[tuple[int, Span]] = []  # each with its first row
        self._groups: dict[int | None, list[Group]] = {}  # by sliding window
        tokens, positions, slots, sampled = (list[int]() for _ in range(4))
        for span in spans:
            self._spans.append((len(tokens), span))
            tokens += span.tokens
            for position in range(span.start, span.end):
                block, offset = divmod(position, BLOCK_TOKENS)
                positions.append(position)
                slots.append(span.blocks[block] * BLOCK_TOKENS + offset)
            sampled += range(len(tokens) - span.sampled, len(tokens))
        self.tokens, self.positions, self.slots = self._to_device(torch.tensor([tokens, positions, slots]))
        self.sampled = self._to_device(torch.tensor(sampled, dtype=torch.long))

    def groups(self, window: int | None) -> list[Group]:
        if window not in self._groups:
            buckets: defaultdict[tuple[int, int], list[tuple[int, Span]]] = defaultdict(list)
            for row, span in self._spans:
                # Contexts within a factor of four share a call, which keeps calls few and padding bounded.
                length_bucket = max(len(visible_positions(span, window)), SHORTEST_BUCKET).bit_length() // 2
                buckets[len(span.tokens), length_bucket].append((row, span))
            self._groups[window] = [self._group(members, window) for members in buckets.values()]
        return self._groups[window]

    def _group(self, members: list[tuple[int, Span]], window: int | None) -> Group:
        spans = [span for _, span in members]
        visible = [visible_positions(span, window) for span in spans]
        # Fused kernels want the mask's rows aligned.
        context = blocks_for(max(map(len, visible))) * BLOCK_TOKENS
        key_positions = torch.tensor([[each.start] for each in visible]) + torch.arange(context)
        # Padding points at the span's own last key, so that it never reads another request's.
        read = key_positions.minimum(torch.tensor([[each[-1]] for each in visible]))
        longest_table = max(len(span.blocks) for span in spans)
        tables = torch.tensor([span.blocks + [0] * (longest_table - len(span.blocks)) for span in spans])
        slots = tables.gather(1, read // BLOCK_TOKENS) * BLOCK_TOKENS + read % BLOCK_TOKENS

        first_rows = torch.tensor([[row] for row, _ in members])
        rows = self._to_device(first_rows + torch.arange(len(spans[0].tokens)))
        distance = self.positions[rows][:, None, :, None] - self._to_device(key_positions)[:, None, None, :]
        hidden = distance < 0
        if window:
            hidden |= distance >= window
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return Group(rows, self._to_device(slots), mask)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=self._device.type == "cuda")


def visible_positions(span: Span, window: int | None) -> range:
    """The positions that any row of a span attends to."""
    first = max(span.start - window + 1, 0) if window else 0
    return range(first, span.end)


def attend(kv: Tensor, step: StepLayout, queries: Tensor, window: int | None, scale: float) -> Tensor:
    """`kv` is one layer of the paged cache, and `queries` is [rows, heads × head width]."""
    _, _, kv_heads, width = kv.shape
    out = queries.new_empty(queries.shape)
    for group in step.groups(window):
        spans, rows = group.rows.shape
        gathered = kv.index_select(0, group.slots.flatten()).unflatten(0, (spans, -1))
        keys, values = gathered.permute(2, 0, 3, 1, 4)  # each [spans, kv_heads, context, width]
        own_queries = queries.index_select(0, group.rows.flatten())
        if rows == 1:
            # In decode, the query heads that share a KV head stand in as rows, so that it is read once.
            own_queries = own_queries.view(spans, kv_heads, -1, width)
            mixed = scaled_dot_product_attention(own_queries, keys, values, group.mask, scale=scale)
        else:
            own_queries = own_queries.view(spans, rows, -1, width).transpose(1, 2)
            heads_per_kv_head = own_queries.shape[1] // kv_heads
            keys = keys.repeat_interleave(heads_per_kv_head, 1)
            values = values.repeat_interleave(heads_per_kv_head, 1)
            mixed = scaled_dot_product_attention(own_queries, keys, values, group.mask, scale=scale)
            mixed = mixed.transpose(1, 2)
        out.index_copy_(0, group.rows.flatten(), mixed.reshape(spans * rows, -1))
    return out

"""Paged attention in torch: a fused call for each group of similar spans, with no host syncs."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.backends.runner import BLOCK_TOKENS, Span
from engine.models.architecture import Architecture


@dataclass(frozen=True)
class Group:
    """Spans with equally many rows and contexts of like length, padded to the longest."""

    rows: Tensor  # [spans, rows of a span]
    slots: Tensor  # [spans, context], where each position's key and value lie
    mask: Tensor  # [spans, 1, rows of a span, context], added to the scores


class StepLayout:
    """A step's indices, built on the host once and shared by all layers."""

    def __init__(self, spans: Sequence[Span], device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._spans: list[tuple[int, Span]] = []  # each with its first row
        self._groups: dict[int | None, list[Group]] = {}
        tokens, positions, slots, sampled = (list[int]() for _ in range(4))
        for span in spans:
            self._spans.append((len(tokens), span))
            tokens += span.tokens
            own = range(span.start, span.start + len(span.tokens))
            positions += own
            slots += [span.blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in own]
            sampled += range(len(tokens) - span.sampled, len(tokens))
        self.tokens, self.positions, self.slots = self._send(torch.tensor([tokens, positions, slots]))
        self.sampled = self._send(torch.tensor(sampled, dtype=torch.long))

    def groups(self, window: int | None) -> list[Group]:
        if window not in self._groups:
            alike: defaultdict[tuple[int, int], list[tuple[int, Span]]] = defaultdict(list)
            for row, span in self._spans:
                # Contexts within a factor of four share a call: few calls, and bounded padding.
                size = max(len(seen_by(span, window)), 128).bit_length() // 2
                alike[len(span.tokens), size].append((row, span))
            self._groups[window] = [self._group(members, window) for members in alike.values()]
        return self._groups[window]

    def _group(self, members: list[tuple[int, Span]], window: int | None) -> Group:
        spans = [span for _, span in members]
        seen = [seen_by(span, window) for span in spans]
        # Fused kernels want the mask's rows aligned.
        context = -(-max(map(len, seen)) // BLOCK_TOKENS) * BLOCK_TOKENS
        keys = torch.tensor([[each.start] for each in seen]) + torch.arange(context)
        # Padding points at the span's own last key, so that it never reads another request's.
        read = keys.minimum(torch.tensor([[each[-1]] for each in seen]))
        most = max(len(span.blocks) for span in spans)
        tables = torch.tensor([span.blocks + [0] * (most - len(span.blocks)) for span in spans])
        slots = tables.gather(1, read // BLOCK_TOKENS) * BLOCK_TOKENS + read % BLOCK_TOKENS

        rows = self._send(torch.tensor([[row] for row, _ in members]) + torch.arange(len(spans[0].tokens)))
        distance = self.positions[rows][:, None, :, None] - self._send(keys)[:, None, None, :]
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return Group(rows, self._send(slots), mask)

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=self._device.type == "cuda")


def seen_by(span: Span, window: int | None) -> range:
    """The positions that any row of a span sees."""
    return range(max(span.start - window + 1, 0) if window else 0, span.start + len(span.tokens))


class PagedCache:
    def __init__(self, shape: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.max_blocks = 0
        self._resizing = threading.Lock()  # blocks are read and written from other threads too
        self._slot_shape = (2, shape.kv_heads, shape.head_width)  # a key, then a value
        self._layers = [torch.empty(0, *self._slot_shape, device=device, dtype=dtype) for _ in shape.layers]
        self.block_bytes = len(shape.layers) * BLOCK_TOKENS * 2 * shape.qkv_widths[1] * dtype.itemsize

    def grow_to(self, blocks: int) -> None:
        """Take memory as blocks come into use, doubling, and a layer at a time to keep the peak low."""
        slots = min(1 << (blocks - 1).bit_length(), self.max_blocks) * BLOCK_TOKENS
        with self._resizing:
            for index, layer in enumerate(self._layers):
                if len(layer) < slots:
                    self._layers[index] = layer.new_empty(slots, *self._slot_shape)
                    self._layers[index][: len(layer)] = layer

    def read(self, block: int) -> Tensor:
        with self._resizing:
            return torch.stack(
                [layer.narrow(0, block * BLOCK_TOKENS, BLOCK_TOKENS) for layer in self._layers]
            )

    def write(self, block: int, values: Tensor) -> None:
        with self._resizing:
            for layer, own in zip(
                self._layers, values.view(-1, BLOCK_TOKENS, *self._slot_shape), strict=True
            ):
                layer.narrow(0, block * BLOCK_TOKENS, BLOCK_TOKENS).copy_(own)

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self._layers[layer].index_copy_(
            0, slots, torch.cat([keys, values], dim=1).view(-1, *self._slot_shape)
        )

    def attend(
        self, layer: int, step: StepLayout, queries: Tensor, window: int | None, scale: float
    ) -> Tensor:
        _, kv_heads, width = self._slot_shape
        out = queries.new_empty(queries.shape)
        for group in step.groups(window):
            spans, rows = group.rows.shape
            stored = self._layers[layer].index_select(0, group.slots.flatten()).unflatten(0, (spans, -1))
            keys, values = stored.permute(2, 0, 3, 1, 4)  # each [spans, kv_heads, context, width]
            asking = queries.index_select(0, group.rows.flatten())
            if rows == 1:
                # The heads that share keys stand in as rows, so that the keys are read once.
                asking = asking.view(spans, kv_heads, -1, width)
                mixed = scaled_dot_product_attention(asking, keys, values, group.mask, scale=scale)
            else:
                asking = asking.view(spans, rows, -1, width).transpose(1, 2)
                keys, values = (x.repeat_interleave(asking.shape[1] // kv_heads, 1) for x in (keys, values))
                mixed = scaled_dot_product_attention(asking, keys, values, group.mask, scale=scale)
                mixed = mixed.transpose(1, 2)
            out.index_copy_(0, group.rows.flatten(), mixed.reshape(spans * rows, -1))
        return out

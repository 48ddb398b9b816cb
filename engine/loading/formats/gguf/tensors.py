"""Undoes what a converter did to tensors. Nothing is read until a back end takes the result."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from engine.loading.formats.gguf.keys import refusal
from engine.models.architecture import Architecture, AttentionShape
from engine.models.weights import StoredTensor, Tensors


def has_tensor(tensors: Tensors, ending: str) -> bool:
    """In any layer."""
    return any(name.endswith(f".{ending}") for name in tensors)


def required(tensors: Tensors, name: str) -> StoredTensor:
    if name not in tensors:
        raise refusal(f"The weights lack the tensor {name}.")
    return tensors[name]


def mapped(
    tensor: StoredTensor, change: Callable[[Tensor], Tensor], shape: tuple[int, ...] | None = None
) -> StoredTensor:
    return StoredTensor(shape or tensor.shape, lambda: change(tensor.read()))


def joined(pieces: Mapping[str, StoredTensor]) -> StoredTensor:
    """The rows of each, one after another."""
    shapes = [piece.shape for piece in pieces.values()]
    if len({shape[1:] for shape in shapes}) > 1:
        raise refusal(f"The tensors {' and '.join(pieces)} differ in width.")
    rows = sum(shape[0] for shape in shapes)
    return StoredTensor((rows, *shapes[0][1:]), lambda: torch.cat([each.read() for each in pieces.values()]))


def reordered(name: str, tensor: StoredTensor, order: Sequence[int], dim: int = 0) -> StoredTensor:
    if tensor.shape[dim] != len(order):
        raise refusal(
            f"The tensor {name} has the shape {list(tensor.shape)}, but the keys give {len(order)}."
        )
    return mapped(tensor, lambda values: values.index_select(dim, torch.tensor(order)))


def with_separate_qkv(tensors: Tensors, shape: Architecture) -> Tensors:
    """Split the projections that the converter's --fuse-qkv joins."""
    result = dict(tensors)
    for index, layer in enumerate(shape.layers):
        if not isinstance(layer.mixer, AttentionShape):
            continue
        kv_width = layer.mixer.kv_width
        spans = {"q": slice(-2 * kv_width), "k": slice(-2 * kv_width, -kv_width), "v": slice(-kv_width, None)}
        for kind in ("weight", "bias"):
            if fused := result.pop(f"blk.{index}.attn_qkv.{kind}", None):
                for letter, span in spans.items():
                    rows = len(range(fused.shape[0])[span])
                    piece = mapped(fused, itemgetter(span), (rows, *fused.shape[1:]))
                    result[f"blk.{index}.attn_{letter}.{kind}"] = piece
    return result

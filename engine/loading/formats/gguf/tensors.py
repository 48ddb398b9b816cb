"""Undoes what a converter did to tensors. Nothing is read until a back end takes the result."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from engine.loading.formats.gguf.keys import refusal
from engine.models.architecture import Architecture, AttentionShape
from engine.models.stored_tensor import StoredTensor, joined
from engine.models.weights import Tensors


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


def joined_projections(pieces: Mapping[str, StoredTensor]) -> StoredTensor:
    if len({piece.shape[1:] for piece in pieces.values()}) > 1:
        raise refusal(f"The tensors {' and '.join(pieces)} differ in width.")
    return joined(list(pieces.values()))


def reordered(name: str, tensor: StoredTensor, order: Sequence[int], dim: int = 0) -> StoredTensor:
    if tensor.shape[dim] != len(order):
        raise refusal(
            f"The tensor {name} has the shape {list(tensor.shape)}, but the keys give {len(order)}."
        )
    if list(order) == list(range(len(order))):
        return tensor
    if dim == 0:
        return tensor.rows(order)
    # Low-bit blocks run along a row, so its columns can move only once it is widened.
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
                    result[f"blk.{index}.attn_{letter}.{kind}"] = fused.rows(range(fused.shape[0])[span])
    return result

"""A hash of a model's architecture and weights. KV block files are named after it."""

import dataclasses
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from engine.models.architecture import Architecture, AttentionShape, Layer, Part
from engine.models.layout import Layout

# Format 1 of the block files hashes these after the rest of their layer.
HASHED_LAST = ("query_norm", "key_norm", "post_attention_norm", "post_mlp_norm")
# The options that it describes after the layers, in its order.
FORMAT_1_OPTIONS = (
    "norm_epsilon", "tied_head", "activation", "gated", "biased", "layer_norm", "head_norms", "post_norms",
    "learned_positions", "embedding_scale",
)  # fmt: skip


class Fingerprint:
    """Its value for a released family must never change, or users' disk caches would all miss.

    It hashes the `repr` of the architecture and the layout, so it depends on their field names too.
    """

    def __init__(self, architecture: Architecture, layout: Layout) -> None:
        # A set's order differs from run to run, and the biases themselves are hashed with the weights.
        shape = replace(architecture, biased=frozenset(), stretched_context=0)
        self._hash = xxh3_128(f"({format_1_description(shape) or shape}, {layout})".encode())
        self._hash.update(options_outside_repr(shape).encode())
        self._layer: int | None = None
        self._held_back: list[Tensor] = []

    def add(self, part: Part, layer: int | None, tensor: Tensor) -> None:
        if layer != self._layer:
            self._layer = layer
            self._hash_held_back()
        if part in HASHED_LAST:
            self._held_back.append(tensor)
        else:
            self._hash_tensor(tensor)

    def hexdigest(self) -> str:
        self._hash_held_back()
        return self._hash.hexdigest()

    def _hash_held_back(self) -> None:
        for tensor in self._held_back:
            self._hash_tensor(tensor)
        self._held_back.clear()

    def _hash_tensor(self, tensor: Tensor) -> None:
        self._hash.update(tensor.detach().contiguous().view(torch.uint8).numpy().data)


def options_outside_repr(shape: Architecture) -> str:
    """The newer options, where they are in use. For a model without them it is empty, so its hash stays."""
    owners = [shape, *(layer.mixer for layer in shape.layers)]
    return "".join(
        f"{index}.{option.name}={getattr(owner, option.name)!r};"
        for index, owner in enumerate(owners)
        for option in dataclasses.fields(owner)
        if not option.repr and getattr(owner, option.name) != option.default
    )


def format_1_description(shape: Architecture) -> str | None:
    """How the first block files described a model. None if it has an option that they did not know."""
    mixers = [layer.mixer for layer in shape.layers if isinstance(layer.mixer, AttentionShape)]
    if not mixers:
        return None
    head_norms = mixers[0].qk_norm == "head"
    heads = {name: getattr(mixers[0], name) for name in ("heads", "kv_heads", "head_width")}
    sizes = {name: getattr(shape, name) for name in ("vocab_size", "context", "width")}
    options: dict[str, Any] = {name: getattr(shape, name, head_norms) for name in FORMAT_1_OPTIONS}

    plain = AttentionShape(**heads, qk_norm="head" if head_norms else None)
    mlp_width = shape.layers[0].mlp_width
    known = Architecture(
        **sizes,
        **{name: value for name, value in options.items() if name != "head_norms"},
        layers=tuple(
            Layer(replace(plain, rotary=each.rotary, window=each.window, scale=each.scale), mlp_width)
            for each in mixers
        ),
    )
    if known != shape:
        return None

    layers = [
        f"Layer(rotary={each.rotary}, window={each.window}, attention_scale={each.scale})" for each in mixers
    ]
    fields = [f"{name}={value}" for name, value in {**sizes, "mlp_width": mlp_width, **heads}.items()]
    fields.append(f"layers=({', '.join(layers)}{',' if len(layers) == 1 else ''})")
    fields += [f"{name}={value!r}" for name, value in options.items()]
    return f"Architecture({', '.join(fields)})"

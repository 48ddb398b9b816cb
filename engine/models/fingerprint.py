"""A hash of a model's architecture and weights. KV block files are named after it."""

from dataclasses import replace

import torch
from torch import Tensor
from xxhash import xxh3_128

from engine.models.architecture import Architecture, Part

# Format 1 of the block files hashes these after the rest of their layer.
HASHED_LAST = ("query_norm", "key_norm", "post_attention_norm", "post_mlp_norm")


class Fingerprint:
    """Its value for a released family must never change, or users' disk caches would all miss.

    It hashes the `repr` of the architecture and the layout, so it depends on their field names too.
    """

    def __init__(self, architecture: Architecture, layout: object) -> None:
        # A set's order differs from run to run. The biases themselves are hashed with the weights.
        described = (replace(architecture, biased=frozenset()), layout)
        self._hash = xxh3_128(repr(described).encode())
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

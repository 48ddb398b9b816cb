"""A hash of a network's options and weights. The files of KV blocks and of packed weights are named by it."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor
from xxhash import xxh3_128

# Raise this when the same options and weights come to mean another network.
FORMAT = 2


class Fingerprint:
    """Every field of a dataclass is hashed, so a new option can never be missed."""

    def __init__(self, *values: object) -> None:
        self._hash = xxh3_128()
        self.add((FORMAT, *values))

    def add(self, value: object) -> None:
        if isinstance(value, Tensor):
            self._hash.update(f"{value.dtype}{list(value.shape)}".encode())
            self._hash.update(value.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        elif is_dataclass(value):
            compared = {field.name: getattr(value, field.name) for field in fields(value) if field.compare}
            self.add((type(value).__name__, compared))
        elif isinstance(value, Mapping):
            self.add(tuple(value.items()))
        elif isinstance(value, frozenset):
            self.add(tuple(sorted(value)))  # a set's order differs from run to run
        elif isinstance(value, tuple | list):
            self._hash.update(f"{len(value)}:".encode())
            for item in value:
                self.add(item)
        else:
            self._hash.update(f"{value!r};".encode())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

"""Finds the decoder's parts among a checkpoint's tensors. Each is read only when a back end takes it."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import LoadError
from engine.models.architecture import Architecture, Part
from engine.models.fingerprint import Fingerprint

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


Tensors = Mapping[str, StoredTensor]  # by name


def count_values(tensors: Tensors) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors.values())


@dataclass(frozen=True)
class Layout:
    """How a family stores its weights."""

    # `{}` is the layer's number. Several names, separated by spaces, are concatenated along their outputs.
    names: Mapping[Part, str]
    ignored: str = "(?!)"  # a pattern for saved buffers that hold no weights
    optional_prefix: str = ""  # the names lack it if the model was saved without its head
    transposed: bool = False  # a layer's matrices are [inputs, outputs]
    norm_offset: float = 0.0  # added to the norms' weights
    adjacent_pairs: bool = False  # rotary positions pair dimension 2i with 2i + 1
    way_out: str = "Check that the config belongs to these weights."  # ends each error's message


def name_some(names: Collection[str]) -> str:
    """For an error's message: the first name, and how many others there are."""
    return min(names) if len(names) == 1 else f"{min(names)} and {len(names) - 1} more"


def not_finite(name: str) -> LoadError:
    return LoadError(f"The tensor {name} holds NaN or infinity. Serve an earlier checkpoint.")


def check_parameters(module: torch.nn.Module) -> None:
    """For a module that is not the decoder. It may mask tokens or positions with -inf, so that is allowed."""
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.numel() and not parameter.max() < math.inf:
            raise not_finite(name)


class Weights:
    def __init__(self, architecture: Architecture, layout: Layout, tensors: Tensors) -> None:
        self.architecture = architecture
        self.parameters = 0  # in the tensors taken so far
        self._layout = layout
        self._tensors = tensors
        self._fingerprint: Fingerprint | None = None
        has_prefix = any(name.startswith(layout.optional_prefix) for name in tensors)
        missing_prefix = "" if has_prefix else layout.optional_prefix
        self._names = {
            part: [name.removeprefix(missing_prefix) for name in names.split()]
            for part, names in layout.names.items()
        }
        self._untaken = {name for name in tensors if not re.search(layout.ignored, name)}

    def start_fingerprint(self) -> Fingerprint:
        """Hash every tensor that is taken from now on."""
        self._fingerprint = Fingerprint(self.architecture, self._layout)
        return self._fingerprint

    def take(
        self, part: Part, layer: int | None, outputs: tuple[int, ...], inputs: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """A part's weight, [sum(outputs), inputs], and its bias if it has one. A norm has no `inputs`."""
        weight = self._concatenated(part, layer, "weight", outputs, inputs)
        if inputs is None:
            weight = weight.float() + self._layout.norm_offset
        if part not in self.architecture.biased:
            return weight, None
        return weight, self._concatenated(part, layer, "bias", outputs, inputs=None)

    def head_is_tied(self) -> bool:
        """A stored head that differs from the embedding is used, whatever the config says."""
        head = self._names["head"][0] + ".weight"
        embedding = self._names["embedding"][0] + ".weight"
        if head not in self._tensors:
            return self.architecture.tied_head
        if not torch.equal(self._tensors[head].read(), self._tensors[embedding].read()):
            return False
        self._untaken.discard(head)
        return True

    def check_all_taken(self) -> None:
        if self._untaken:
            raise self._error(f"The weights hold an unexpected tensor, {name_some(self._untaken)}.")

    def _concatenated(
        self, part: Part, layer: int | None, suffix: str, outputs: tuple[int, ...], inputs: int | None
    ) -> Tensor:
        names = [f"{name.format(layer)}.{suffix}" for name in self._names[part]]
        widths = outputs if len(names) > 1 else (sum(outputs),)
        is_transposed = self._layout.transposed and layer is not None and inputs is not None
        pieces = []
        for name, width in zip(names, widths, strict=True):
            shape = (width,) if inputs is None else (width, inputs)
            tensor = self._read(name, shape[::-1] if is_transposed else shape)
            if self._fingerprint:
                self._fingerprint.add(part, layer, tensor)
            pieces.append(tensor.T if is_transposed else tensor)
        if part == "qkv" and self._layout.adjacent_pairs:
            pieces[:2] = map(self._deinterleaved, pieces[:2])
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def _deinterleaved(self, outputs: Tensor) -> Tensor:
        """Reorder each head's outputs from interleaved rotary pairs to two halves."""
        pairs = self.architecture.head_width // 2
        return torch.unflatten(outputs, 0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise self._error(f"The weights lack the tensor {name}.")
        tensor = self._tensors[name].read()
        if tensor.shape != shape:
            raise self._error(
                f"The tensor {name} has the shape {list(tensor.shape)}, but the config gives {list(shape)}."
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise LoadError(f"The tensor {name} is quantised ({tensor.dtype}). Serve the original weights.")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise not_finite(name)
        self._untaken.discard(name)
        self.parameters += tensor.numel()
        return tensor

    def _error(self, fault: str) -> LoadError:
        return LoadError(f"{fault} {self._layout.way_out}")

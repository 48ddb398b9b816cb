"""Finds the network's parts among a checkpoint's tensors, strictly and one at a time."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from xxhash import xxh3_128

from engine.errors import LoadError
from engine.models.architecture import Architecture, Part

# Each tensor's name, and a function that reads it.
Tensors = Mapping[str, Callable[[], Tensor]]


@dataclass(frozen=True)
class Layout:
    """How a family stores its weights."""

    # Several names, parted by spaces, are joined along their outputs. `{}` is the layer's number.
    names: Mapping[Part, str]
    ignored: str = "(?!)"  # a pattern for saved buffers that hold no weights
    optional_prefix: str = ""  # which a model that was saved without its head lacks
    transposed: bool = False  # a layer's matrices are [inputs, outputs]
    norm_offset: float = 0.0  # is added to the norms' weights
    adjacent_pairs: bool = False  # rotary positions turn dimension 2i with 2i + 1
    way_out: str = "Check that the config belongs to these weights."


def some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Weights:
    def __init__(self, architecture: Architecture, layout: Layout, tensors: Tensors) -> None:
        self.architecture = architecture
        self.parameters = 0
        self._layout = layout
        # Without the set, whose order differs from run to run. The biases themselves are hashed.
        self._checksum = xxh3_128(repr((replace(architecture, biased=frozenset()), layout)).encode())
        self._tensors = tensors
        prefixed = any(name.startswith(layout.optional_prefix) for name in tensors)
        self._names = {
            part: [name if prefixed else name.removeprefix(layout.optional_prefix) for name in names.split()]
            for part, names in layout.names.items()
        }
        self._left = {name for name in tensors if not re.search(layout.ignored, name)}

    @property
    def fingerprint(self) -> str:
        """Of the architecture and all the weights that have been taken."""
        return self._checksum.hexdigest()

    def take(
        self, part: Part, layer: int | None, outputs: tuple[int, ...], inputs: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """A part's weight, [sum(outputs), inputs], and its bias if the architecture gives it one."""
        layout, stems = self._layout, [name.format(layer) for name in self._names[part]]
        sizes = outputs if len(stems) > 1 else (sum(outputs),)

        def joined(suffix: str, *columns: int) -> Tensor:
            transposed = layout.transposed and layer is not None and bool(columns)
            pieces = [
                self._read(stem + suffix, (*columns, size)).T
                if transposed
                else self._read(stem + suffix, (size, *columns))
                for stem, size in zip(stems, sizes, strict=True)
            ]
            if part == "qkv" and layout.adjacent_pairs:
                pieces[:2] = map(self._pairs_apart, pieces[:2])
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        weight = (
            joined(".weight").float() + layout.norm_offset if inputs is None else joined(".weight", inputs)
        )
        return weight, joined(".bias") if part in self.architecture.biased else None

    def head_is_tied(self) -> bool:
        """A stored head that differs from the embedding is the head, whatever the config says."""
        head, embedding = (self._names[part][0] + ".weight" for part in ("head", "embedding"))
        if head not in self._tensors:
            return self.architecture.tied_head
        if not torch.equal(self._tensors[head](), self._tensors[embedding]()):
            return False
        self._left.discard(head)
        return True

    def check_all_taken(self) -> None:
        if self._left:
            raise LoadError(
                f"The weights hold an unexpected tensor, {some(self._left)}. {self._layout.way_out}"
            )

    def _pairs_apart(self, outputs: Tensor) -> Tensor:
        """Reorder each head's outputs, so that the first of every pair comes before all the seconds."""
        pairs = self.architecture.head_width // 2
        return torch.unflatten(outputs, 0, (-1, pairs, 2)).transpose(1, 2).flatten(0, 2)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise LoadError(f"The weights lack the tensor {name}. {self._layout.way_out}")
        tensor = self._tensors[name]()
        if tensor.shape != shape:
            raise LoadError(
                f"The tensor {name} has the shape {list(tensor.shape)}, but the config gives {list(shape)}. "
                + self._layout.way_out
            )
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise LoadError(f"The tensor {name} is quantised ({tensor.dtype}). Serve the original weights.")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise LoadError(f"The tensor {name} holds NaN or infinity. Serve an earlier checkpoint.")
        self._left.discard(name)
        self.parameters += tensor.numel()
        self._checksum.update(tensor.detach().contiguous().view(torch.uint8).numpy().data)
        return tensor

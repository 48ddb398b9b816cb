"""Finds the network's parts among a checkpoint's tensors, strictly and one at a time."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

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


class Weights:
    def __init__(self, architecture: Architecture, layout: Layout, tensors: Tensors) -> None:
        self.architecture = architecture
        self.parameters = 0
        self._layout = layout
        self._tensors = tensors
        self._left = {name for name in tensors if not re.search(layout.ignored, name)}

    def take(
        self, part: Part, layer: int | None, outputs: tuple[int, ...], inputs: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """A part's weight, [sum(outputs), inputs], and its bias if the architecture gives it one."""
        stems = self._layout.names[part].replace("{}", str(layer)).split()
        sizes = outputs if len(stems) > 1 else (sum(outputs),)

        def joined(suffix: str, *columns: int) -> Tensor:
            pieces = [self._read(s + suffix, (size, *columns)) for s, size in zip(stems, sizes, strict=True)]
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        weight = joined(".weight") if inputs is None else joined(".weight", inputs)
        return weight, joined(".bias") if part in self.architecture.biased else None

    def head_is_tied(self) -> bool:
        """A stored head that differs from the embedding is the head, whatever the config says."""
        head, embedding = (self._layout.names[part] + ".weight" for part in ("head", "embedding"))
        if head not in self._tensors:
            return self.architecture.tied_head
        if not torch.equal(self._tensors[head](), self._tensors[embedding]()):
            return False
        self._left.discard(head)
        return True

    def check_all_taken(self) -> None:
        if self._left:
            more = f" and {len(self._left) - 1} more" if len(self._left) > 1 else ""
            raise LoadError(
                f"The weights hold an unexpected tensor, {min(self._left)}{more}. "
                "Check that the config belongs to these weights."
            )

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._tensors:
            raise LoadError(f"The weights lack the tensor {name}. Check that they fit the config.")
        tensor = self._tensors[name]()
        if tensor.shape != shape:
            raise LoadError(
                f"The tensor {name} has the shape {list(tensor.shape)}, but the config gives {list(shape)}. "
                "Check that the config belongs to these weights."
            )
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise LoadError(f"The tensor {name} is quantised ({tensor.dtype}). Serve the original weights.")
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise LoadError(f"The tensor {name} holds NaN or infinity. Serve an earlier checkpoint.")
        self._left.discard(name)
        self.parameters += tensor.numel()
        return tensor

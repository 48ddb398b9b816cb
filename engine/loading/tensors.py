"""Opens the weights files of a model folder, without reading their tensors yet."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import LoadError
from engine.loading.pickles import read_torch_file
from engine.models.weights import Tensors


def open_weights(paths: list[Path]) -> Tensors:
    tensors: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        if not path.is_file():
            raise LoadError(f"The weights file {path} is missing. Download or save the model again.")
        if path.suffix == ".bin":
            tensors |= {name: tensor.detach for name, tensor in read_torch_file(path).items()}
            continue
        try:
            names = safe_open(path, framework="pt").keys()
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is cut off or damaged ({error}). Download or save it again.") from None
        tensors |= {name: partial(read_tensor, path, name) for name in names}
    return tensors


def read_tensor(path: Path, name: str) -> Tensor:
    # The file is mapped anew each time, so that the pages of tensors already read do not stay resident.
    tensor: Tensor = safe_open(path, framework="pt").get_tensor(name)
    return tensor

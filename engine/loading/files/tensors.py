"""Opens the weights files of a model folder, without reading their tensors yet."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import LoadError
from engine.loading.files.pickles import TorchFile
from engine.loading.files.versions import StableFile
from engine.models.stored_tensor import StoredTensor
from engine.models.weights import Tensors


def open_weights(paths: list[Path]) -> Tensors:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        if not path.is_file():
            raise LoadError(f"The weights file {path} is missing. Download or save the model again.")
        if path.suffix == ".bin":
            tensors |= open_state_dict(path)
        else:
            tensors |= open_safetensors(path)
    return tensors


def open_state_dict(path: Path) -> Tensors:
    file = TorchFile(path)
    state = file.content
    if not isinstance(state, dict) or not all(isinstance(each, Tensor) for each in state.values()):
        raise LoadError(f"{path} should hold only a state dict, as `save_pretrained` writes it.")
    return {name: file.stored(tensor) for name, tensor in state.items()}


def open_safetensors(path: Path) -> Tensors:
    file = StableFile(path)
    try:
        with file.reading():
            opened = safe_open(path, framework="pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{path} is cut off or damaged ({error}). Download or save it again.") from None

    def read(name: str) -> Tensor:
        with file.reading():
            tensor: Tensor = opened.get_tensor(name)
        return tensor

    names = opened.keys()
    return {
        name: StoredTensor(tuple(opened.get_slice(name).get_shape()), partial(read, name)) for name in names
    }

"""Reads the files of a model folder, and names the one that is at fault."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import LoadError
from engine.loading.pickles import read_torch_file
from engine.models.weights import Tensors

WEIGHTS_NAMES = ("model.safetensors", "pytorch_model.bin")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        content = json.loads(read_text(path)) if path.exists() else {}
    except ValueError as error:
        raise LoadError(f"{path} is cut off or not JSON ({error}). Download or save it again.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} should hold a JSON object.")
    return content


def weight_files(folder: Path) -> list[Path]:
    for name in WEIGHTS_NAMES:
        if (folder / name).exists():
            return [folder / name]
        if shards := read_json(folder / f"{name}.index.json").get("weight_map"):
            return sorted({folder / shard for shard in shards.values()})
    return [folder / WEIGHTS_NAMES[0]]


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
    # Mapped anew each time, so that the pages of tensors already read do not stay resident.
    tensor: Tensor = safe_open(path, framework="pt").get_tensor(name)
    return tensor

"""Reads the files of a model folder, and names the one that is at fault."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import LoadError
from engine.models.weights import Tensors


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} should hold a JSON object.")
    return content


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    return sorted({folder / name for name in shards.values()}) if shards and not single.exists() else [single]


def open_safetensors(paths: list[Path]) -> Tensors:
    tensors: dict[str, Callable[[], Tensor]] = {}
    for path in paths:
        if not path.is_file():
            raise LoadError(f"The weights file {path} is missing. Download or save the model again.")
        try:
            file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path} is cut off or damaged ({error}). Download or save it again.") from None
        tensors |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    return tensors

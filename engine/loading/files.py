"""Reads the files of a model folder, and names the one that is at fault."""

import json
from pathlib import Path
from typing import Any

from engine.errors import LoadError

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

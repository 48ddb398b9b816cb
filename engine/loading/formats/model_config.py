"""Reads --model-config: what a checkpoint does not record about its own shape."""

import json
from pathlib import Path
from typing import Any

from engine.errors import LoadError
from engine.loading.files.folder import read_json
from engine.options import EngineOptions

PYTHON_SPELLINGS = {"True": True, "False": False, "None": None}


def given_config(options: EngineOptions) -> dict[str, Any]:
    """The keys and values that the user gave. Of two entries with the same key, the later wins."""
    config: dict[str, Any] = {}
    for entry in options.model_config:
        config.update(parse_entry(entry))
    return config


def keys_to_read(options: EngineOptions) -> set[str]:
    """Those that something has to read. A whole config.json of transformers' has many that nothing does."""
    entries = [parse_entry(entry) for entry in options.model_config]
    return {key for entry in entries if "model_type" not in entry or len(entry) == 1 for key in entry}


def refuse_given_config(options: EngineOptions, reason: str) -> None:
    if keys := given_config(options):
        raise LoadError(f"--model-config sets {min(keys)}, which nothing reads: {reason}")


def parse_entry(entry: str) -> dict[str, Any]:
    key, equals, text = entry.partition("=")
    if equals and key.strip().isidentifier():
        return {key.strip(): parse_value(text.strip())}
    return read_config_file(entry)


def parse_value(text: str) -> Any:
    """A number, a truth value or any other JSON is read as such. The rest is text."""
    if text in PYTHON_SPELLINGS:
        return PYTHON_SPELLINGS[text]
    for parse in (json.loads, int, float):  # JSON has neither 10_000 nor .5
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def read_config_file(name: str) -> dict[str, Any]:
    try:
        path = Path(name).expanduser()
        found = path.is_file()
    except (OSError, RuntimeError):
        found = False
    if not found:
        raise LoadError(f"--model-config takes KEY=VALUE or a JSON file's path, and {name} is neither.")
    return read_json(path)

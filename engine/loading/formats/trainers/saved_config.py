"""Finds a training checkpoint's config: inside it, or in a JSON file beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.errors import LoadError
from engine.loading.files.folder import read_json
from engine.loading.files.pickles import StandIn, fields_of
from engine.models.families.hyperparameters import Source, has_head_count

# In this order, because nanoGPT keeps its training settings under `config`.
CONFIG_KEYS = ("model_args", "model_config", "config", "args", "cfg", "hparams", "hyper_parameters")
JSON_NAMES = ("config", "model_config", "model_args", "params", "hparams", "hyperparameters", "args")
# A tokenizer or a data set may lie there too, and no config is this large.
MAX_CONFIG_BYTES = 1 << 18


def config_in(saved: Mapping[Any, Any]) -> Mapping[str, Any] | StandIn:
    """With no config of its own, a script may have saved its settings beside the weights, one by one."""
    for key in CONFIG_KEYS:
        if isinstance(config := saved.get(key), dict | StandIn):
            return config
    for config in saved.values():
        if has_head_count(fields_of(config)):
            return config if isinstance(config, StandIn) else fields_of(config)
    loose = {key: value for key, value in saved.items() if isinstance(value, bool | int | float | str)}
    return {key: value for key, value in loose.items() if isinstance(key, str)}


def flattened(config: Mapping[str, Any] | StandIn) -> dict[str, Any]:
    """A config of the whole run has the model's as one of its sections."""
    fields = dict(fields_of(config))
    if has_head_count(fields):
        return fields
    for key in ("model", *CONFIG_KEYS):
        if section := fields_of(fields.get(key)):
            return fields | dict(section)
    return fields


def json_beside(weights: Path) -> Source | None:
    """The file that is named after the weights, or as configs are, or else the only one with a head count."""
    stem, folder = weights.stem, weights.parent
    own_names = (weights.name, stem, f"{stem}_config", f"{stem}.config", f"{stem}-config")
    named = [folder / f"{name}.json" for name in (*own_names, *JSON_NAMES)]
    configs = [Source(str(path), flattened(read_json(path))) for path in named if is_small_file(path)]
    if chosen := next((each for each in configs if has_head_count(each.values)), None):
        return chosen
    others = [other_json(path) for path in sorted(folder.glob("*.json")) if is_small_file(path)]
    with_heads = [each for each in others if has_head_count(each.values)]
    # A file that is named after other weights belongs to them.
    siblings = {path.stem for path in folder.glob(f"*{weights.suffix}")}
    with_heads = [each for each in with_heads if Path(each.name).stem not in siblings]
    return with_heads[0] if len(with_heads) == 1 else next(iter(configs), None)


def other_json(path: Path) -> Source:
    try:
        return Source(str(path), flattened(read_json(path)))
    except LoadError:
        return Source(str(path), {})


def is_small_file(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES
    except OSError:
        return False

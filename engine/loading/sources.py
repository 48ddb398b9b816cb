"""Finds the files of every model that the options name. They all share one base."""

from pathlib import Path
from typing import NamedTuple

from engine.errors import LoadError
from engine.loading.adapters.saved import (
    Base,
    SavedAdapter,
    find_adapter,
    locate_base,
    other_base_notices,
    unapplied_adapter_notices,
)
from engine.loading.checkpoint import Checkpoint
from engine.loading.files.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from engine.loading.formats.detect import open_checkpoint
from engine.loading.formats.hf.sentence_transformers import MODULES
from engine.loading.hub.locate import locate_model
from engine.options import EngineOptions


class ModelSource(NamedTuple):
    name: str
    adapter: SavedAdapter | None  # None for the base itself
    notices: tuple[str, ...]
    revision: str | None = None  # the commit, if it is the first model and comes from the hub


def find_sources(options: EngineOptions) -> tuple[Base, list[ModelSource]]:
    # Adapters are small, so a mistake in one is reported before the base is downloaded.
    others = [(given, *required_adapter(given)) for given in options.adapter]
    located = locate_model(options.model, options.revision)
    if adapter := find_adapter(located.path):
        base = locate_base(adapter)
        notices = [*located.notices, *base.located.notices]
    else:
        base = Base(options.model, located)
        notices = [*located.notices, *unapplied_adapter_notices(located.path)]

    sources = [ModelSource(model_name(options.model), adapter, tuple(notices), located.revision)]
    for given, other, own_notices in others:
        sources.append(
            ModelSource(model_name(given), other, (*own_notices, *other_base_notices(other, base)))
        )
    return base, sources


def open_sources(options: EngineOptions) -> tuple[Base, list[ModelSource], Checkpoint]:
    """The checkpoint is the base's."""
    base, sources = find_sources(options)
    if any(each.adapter and (each.adapter.folder / MODULES).exists() for each in sources):
        raise LoadError("The adapter is an embedder's. Merge it into its base, and serve the merged model.")
    return base, sources, open_checkpoint(base.located.path, options)


def chosen_files(options: EngineOptions) -> list[tuple[Path, ...]]:
    """What each model's `files` would be if it were loaded now. No weights are read."""
    base, sources = find_sources(options)
    return [
        (each.adapter.weights,) if each.adapter else open_checkpoint(base.located.path, options).files
        for each in sources
    ]


def required_adapter(given: str) -> tuple[SavedAdapter, tuple[str, ...]]:
    located = locate_model(given, revision=None, only_adapter=True)
    # A folder may hold a merged copy too, but here it is the adapter that is meant.
    config = located.path / ADAPTER_CONFIG
    adapter = find_adapter(config if config.exists() else located.path)
    if not adapter:
        raise LoadError(
            f"{given} is not a PEFT adapter. To serve it as a model of its own, name it without --adapter."
        )
    return adapter, located.notices


def model_name(given: str) -> str:
    """A hub id as it is, or the last part of a path."""
    path = Path(given).expanduser()
    if not path.exists():
        return given
    if path.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        path = path.parent
    return path.resolve().name if path.name in ("", "..") else path.name

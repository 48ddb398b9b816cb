"""Reads `models`, which is a list of names, or a table of settings for each model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.config.model_settings import SERVER_WIDE
from app.config.settings import ModelEntry
from app.config.values import MODELS, SETTINGS, beside, check_path, check_paths, convert, read_table
from app.errors import StartupError


class ModelSources:
    """Gathers the models beyond `model`. A later list replaces an earlier one, and so does a later table."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._tables: dict[str, ModelEntry] = {}

    def add(self, given: Any, file: Path | None = None) -> None:
        if isinstance(given, Mapping):
            self._tables |= {name: model_table(name, table, file) for name, table in given.items()}
        elif given:
            listed = given if isinstance(given, list | tuple) else [given]
            names = [convert(SETTINGS["model"], name, MODELS) for name in listed]
            self._names = [beside(file, SETTINGS["model"], name) if file else name for name in names]
            for name in self._names:
                check_path(name, MODELS)

    def entries(self, first: str | None) -> tuple[ModelEntry, ...]:
        """Named models come before tables. A name may be a table's, which then takes that place."""
        if not self._names and not self._tables:
            return ()
        names = [first, *self._names] if first else self._names
        named = [self._tables.get(name) or ModelEntry({"model": name}) for name in names]
        return (*named, *(table for name, table in self._tables.items() if name not in names))


def model_table(name: str, table: Any, file: Path | None) -> ModelEntry:
    source = f"[models.{name}]" + (f" of {file}" if file else "")
    if not name or not isinstance(table, Mapping):
        raise StartupError(f'{source} should be a named table of settings, such as model = "owner/repo".')
    if any(
        isinstance(value, Mapping) and key.replace("-", "_") not in SETTINGS for key, value in table.items()
    ):
        raise StartupError(f'{source} holds another table. Put a name with dots in quotes: [models."a.b"].')
    own = read_table({"model": name, **table}, source, file)
    if misplaced := own.keys() & set(SERVER_WIDE):
        raise StartupError(f"{min(misplaced)} is for the whole server. Move it above {source}.")
    check_paths(own)
    return ModelEntry(own | {"served_name": (name, *own.get("served_name", ()))}, is_table=True)

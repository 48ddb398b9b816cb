"""Gathers settings from flags, the environment and a file, in that order of precedence."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from app.config.model_settings import SERVER_WIDE
from app.config.settings import ModelEntry, Settings
from app.errors import StartupError

PREFIX = "RUSHLIGHT_"
MODELS = "models"
PATHS = (
    "model",
    "draft_model",
    "tokenizer",
    "model_class",
    "chat_template",
    "cache_dir",
    "data_dir",
    "weights_cache",
)


class Setting(NamedTuple):
    name: str
    annotation: Any
    kind: inspect.Type  # of one value, without None
    repeatable: bool
    default: Any
    description: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def choices(self) -> list[str]:
        return list(map(str, self.kind.values)) if isinstance(self.kind, inspect.LiteralType) else []


def describe(field: msgspec.structs.FieldInfo) -> Setting:
    kind = inspect.type_info(field.type)
    assert isinstance(kind, inspect.Metadata), f"{field.name} needs a description"
    description, kind = (kind.extra_json_schema or {})["description"], kind.type
    repeatable = isinstance(kind, inspect.VarTupleType)
    if isinstance(kind, inspect.VarTupleType):
        kind = kind.item_type
    elif isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    return Setting(field.name, field.type, kind, repeatable, field.default, description)


SETTINGS = {field.name: describe(field) for field in msgspec.structs.fields(Settings) if field.name != MODELS}


def configure(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    file: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """`models` may be a list of further models' names, or a table of settings for each model, by name.

    `defaults` are a command's own, which any source overrides.
    """
    values = dict(defaults or {})
    models = ModelSources()
    if file := file or environment.get(PREFIX + "CONFIG"):
        check_path(file, "--config")
        path = Path(file).expanduser()
        content = read_file(path)
        models.add(content.pop(MODELS, None), path)
        values |= read_table(content, file, path)
    for key, text in environment.items():
        if key == PREFIX + MODELS.upper():
            models.add(split(text))
        elif key.startswith(PREFIX) and key != PREFIX + "CONFIG" and text and not is_service_link(key, text):
            setting = find(key, key, {PREFIX + name.upper(): each for name, each in SETTINGS.items()})
            values[setting.name] = convert(setting, split(text) if setting.repeatable else text, key)
    for name, value in flags.items():
        if name == MODELS:
            models.add(value)
        elif value is not None and value != ():
            setting = find(name.replace("-", "_"), name, SETTINGS)
            values[setting.name] = convert(setting, value, setting.flag)
    check_paths(values)
    return Settings(**values, models=models.entries(values.get("model")))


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
    own = read_table({"model": name, **table}, source, file)
    if misplaced := own.keys() & set(SERVER_WIDE):
        raise StartupError(f"{min(misplaced)} is for the whole server. Move it above {source}.")
    check_paths(own)
    return ModelEntry(own | {"served_name": (name, *own.get("served_name", ()))}, is_table=True)


def read_table(table: Mapping[str, Any], source: str, file: Path | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping) and key.replace("-", "_") not in SETTINGS and source.startswith("["):
            raise StartupError(
                f'{source} holds a table, {key}. Put a name with dots in quotes: [models."a.b"].'
            )
        setting = find(key.replace("-", "_"), f"{key} in {source}", SETTINGS)
        if setting.name in values:
            raise StartupError(f"{setting.name} is set twice in {source}. Keep one spelling.")
        value = convert(setting, value, f"{key} in {source}")
        if file and setting.name in PATHS:
            value = beside(file, setting, value)
        elif file and setting.name in ("model_config", "adapter"):
            value = tuple(beside(file, setting, each) for each in value)
        values[setting.name] = value
    return values


def check_paths(values: Mapping[str, Any]) -> None:
    for name in values.keys() & PATHS:
        if values[name] is not None:
            check_path(values[name], SETTINGS[name].flag)
    for adapter in values.get("adapter", ()):
        check_path(adapter, "--adapter")


def is_service_link(key: str, value: str) -> bool:
    """Kubernetes gives every pod variables like these for each Service, which may be called rushlight too."""
    if re.search(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$", key):
        return True
    return key.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))


def check_path(path: str, source: str) -> None:
    with suppress(RuntimeError):
        if "\0" not in str(Path(path).expanduser()):
            return
    raise StartupError(f"Bad value for {source}. It is not a path, or its ~ names no user.")


def read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"The settings file {path} is not UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"The settings file {path} is not valid TOML: {error}.") from None


def beside(file: Path, setting: Setting, name: str) -> str:
    """A relative path in a settings file is relative to that file, if such a path exists."""
    without_class_name = re.sub(r":\w+$", "", name) if setting.name == "model_class" else name
    # Unlike `Path.exists`, this never raises, whatever the name holds.
    exists = os.path.exists(file.parent / without_class_name)  # noqa: PTH110
    return str(file.parent / name) if exists else name


def find(key: str, source: str, known: Mapping[str, Setting]) -> Setting:
    if key not in known:
        raise StartupError(f"Unknown setting {source}. {suggestion(key, known)}")
    return known[key]


def suggestion(key: str, known: Iterable[str]) -> str:
    return f"Did you mean {difflib.get_close_matches(key, list(known), n=1, cutoff=0)[0]}?"


def split(text: str) -> Any:
    """Several values in one variable: a JSON list, or else values separated by commas."""
    try:
        if isinstance(values := json.loads(text), list):
            return values
    except ValueError:
        pass
    return [part.strip() for part in text.split(",") if part.strip()]


def convert(setting: Setting, value: Any, source: str) -> Any:
    if setting.name == "model_config" and isinstance(value, Mapping):
        value = [f"{key}={json.dumps(item, default=str)}" for key, item in value.items()]
    if setting.repeatable and isinstance(value, str | int):
        value = [value]
    try:
        # Lax mode would refuse ".5", which people type.
        if isinstance(value, str) and isinstance(setting.kind, inspect.FloatType):
            value = float(value)
        return msgspec.convert(value, setting.annotation, strict=False)
    except ValueError as error:
        # The value is left out: it may be a key.
        cause = f"Choose one of {', '.join(setting.choices)}" if setting.choices else str(error)
        raise StartupError(f"Bad value for {source}. {cause.replace(' | null', '')}.") from None

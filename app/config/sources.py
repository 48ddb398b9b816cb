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

from app.config.settings import Settings
from app.errors import StartupError

PREFIX = "RUSHLIGHT_"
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


SETTINGS = {field.name: describe(field) for field in msgspec.structs.fields(Settings)}


def configure(flags: Mapping[str, Any], environment: Mapping[str, str], file: str | None = None) -> Settings:
    values = {}
    if file := file or environment.get(PREFIX + "CONFIG"):
        check_path(file, "--config")
        path = Path(file).expanduser()
        for key, value in read_file(path).items():
            setting = find(key.replace("-", "_"), f"{key} in {file}", SETTINGS)
            if setting.name in values:
                raise StartupError(f"{setting.name} is set twice in {file}. Keep one spelling.")
            values[setting.name] = convert(setting, value, f"{key} in {file}")
            if setting.name in PATHS:
                values[setting.name] = beside(path, setting, values[setting.name])
            elif setting.name in ("model_config", "adapter"):
                values[setting.name] = tuple(beside(path, setting, each) for each in values[setting.name])
    for key, text in environment.items():
        if key.startswith(PREFIX) and key != PREFIX + "CONFIG" and text and not is_service_link(key, text):
            setting = find(key, key, {PREFIX + name.upper(): each for name, each in SETTINGS.items()})
            values[setting.name] = convert(setting, split(text) if setting.repeatable else text, key)
    for name, value in flags.items():
        if value is not None and value != ():
            setting = find(name.replace("-", "_"), name, SETTINGS)
            values[setting.name] = convert(setting, value, setting.flag)
    for name in values.keys() & PATHS:
        check_path(values[name], SETTINGS[name].flag)
    for adapter in values.get("adapter", ()):
        check_path(adapter, "--adapter")
    return Settings(**values)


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

"""Gathers settings from flags, the environment and a file, in that order of precedence."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.config.model_sources import ModelSources
from app.config.settings import Settings
from app.config.values import MODELS, SETTINGS, check_path, check_paths, convert, find, read_table
from app.errors import StartupError

PREFIX = "RUSHLIGHT_"


def configure(
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    file: str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """`defaults` are a command's own, which any source overrides."""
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


def is_service_link(key: str, value: str) -> bool:
    """Kubernetes gives every pod variables like these for each Service, which may be called rushlight too."""
    if re.search(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$", key):
        return True
    return key.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))


def read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"The settings file {path} is not UTF-8. Save it in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"The settings file {path} is not valid TOML: {error}.") from None


def split(text: str) -> Any:
    """Several values in one variable: a JSON list, or else values separated by commas."""
    try:
        if isinstance(values := json.loads(text), list):
            return values
    except ValueError:
        pass
    return [part.strip() for part in text.split(",") if part.strip()]

"""Turns a checkpoint's config, and --model-config, into the arguments that a user's class expects."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from inspect import Parameter
from typing import Any, NoReturn, get_args

from torch import nn

from engine.errors import LoadError
from engine.loading.files.pickles import StandIn
from engine.loading.user.config import ClassConfig
from engine.loading.user.importer import names_in_source, user_modules
from engine.models.families.hyperparameters import CONTEXT, FLAG, SYNONYMS, unread_key

CONFIG_NAMES = ("config", "cfg", "args", "params", "hparams", "conf")
PROGRESS = {"epoch", "step", "global_step", "iter_num", "loss", "val_loss", "best_val_loss"}
SCALARS = (bool, int, float, str)
Arguments = tuple[list[Any], dict[str, Any]]


def how_to_give(*keys: str) -> str:
    return "Give " + " ".join(f"{FLAG} {key}=VALUE" for key in keys)


class MissingKey(KeyError):
    """Unlike a KeyError's, its message is not quoted."""

    def __str__(self) -> str:
        return str(self.args[0])


class Attributes(dict[str, Any]):
    """Stands in for a config whose class cannot be found. It can be read as a dict or as an object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the checkpoint's config has no {name}. {how_to_give(name)}")
        return self[name]

    def __missing__(self, name: str) -> NoReturn:
        raise MissingKey(f"the checkpoint's config has no {name}. {how_to_give(name)}")


def arguments_for(model: type[nn.Module], config: Mapping[str, Any] | StandIn) -> Arguments:
    """A class takes a config object, or the config's keys by name, or both, or it reads globals."""
    if not isinstance(config, ClassConfig):
        config = ClassConfig(config, beside={}, given={}, must_be_read=(), tensors={}, measured={})
    return Binder(model, config).arguments()


class Binder:
    def __init__(self, model: type[nn.Module], config: ClassConfig) -> None:
        self._model, self._config = model, config
        self._classes = {kind.__name__: kind for kind in user_classes(model)}
        self._saved = rebuilt(config.saved, self._classes)
        self._declared = {**config.beside, **as_mapping(self._saved), **config.given}
        self._mentioned = names_in_source(model)
        # A checkpoint may record only its step and its loss.
        self._has_config = bool(self._mentioned & ({*config.beside, *as_mapping(self._saved)} - PROGRESS))
        self._inferred = {key: value for key, value in config.inferred.items() if key in self._mentioned}
        self._read = set(CONTEXT)  # the server reads the window, even if the class does not

    def arguments(self) -> Arguments:
        self._set_constants()
        values = dict(self._declared)
        parameter = self._config_parameter()
        if parameter:
            # A trainer's device is not the server's.
            names = named_parameters(self._model).keys() - {"device"}
            values = {key: value for key, value in values.items() if key in names}
            values[parameter.name] = self._config_object(parameter)
        elif takes_any(self._model):
            self._read |= self._mentioned
        positional, named = self._bound(self._model, values)
        for key in sorted(set(self._config.must_be_read) - self._read):
            raise unread_key(key, self._model.__name__, self._read - set(CONTEXT))
        return positional, named

    def _set_constants(self) -> None:
        """A script may keep its settings as globals, or as attributes of the class."""
        for holder in (self._model, *user_modules(self._model)):
            for key, value in self._config.given.items():
                if isinstance(vars(holder).get(key), SCALARS):
                    setattr(holder, key, value)
                    self._read.add(key)

    def _config_parameter(self) -> Parameter | None:
        parameters = list(named_parameters(self._model).values())
        for parameter in parameters:
            if parameter.name in CONFIG_NAMES and not isinstance(self._declared.get(parameter.name), SCALARS):
                return parameter
            if self._annotated(parameter) and parameter.name not in self._declared:
                return parameter
        # As the first argument, a config may have any name.
        if not parameters or parameters[0].name in (*self._declared, *self._inferred):
            return None
        is_required = parameters[0].default is Parameter.empty
        return parameters[0] if is_required and not is_setting(parameters[0]) else None

    def _annotated(self, parameter: Parameter) -> type | None:
        for named in (parameter.annotation, *get_args(parameter.annotation)):
            own = self._classes.get(getattr(named, "__name__", None) or str(named).split(" |")[0])
            if own and not issubclass(own, Enum):
                return own
            if isinstance(named, type) and is_named_as_config(named):  # a library's
                return named
        return None

    def _config_object(self, parameter: Parameter) -> Any:
        # Lightning saves a constructor's arguments by name, so the config may lie one level down.
        saved = self._declared.get(parameter.name) or self._saved
        if not isinstance(saved, Mapping):  # the user's own dataclass, as it was pickled
            names = as_mapping(saved).keys()
            self._read.update(names)
            for key in names & self._config.given.keys():
                object.__setattr__(saved, key, self._config.given[key])
            return saved

        default = parameter.default
        defaults = as_mapping(default) if isinstance(default, Mapping) or is_dataclass_object(default) else {}
        fields = {**defaults, **self._inferred, **self._declared, **saved, **self._config.given}
        if kind := self._config_class(parameter, fields):
            return self._construct(kind, fields)
        self._read |= self._mentioned
        last_resort = {
            key: value for key, value in self._config.last_resort.items() if key in self._mentioned
        }
        return Attributes(fields if self._has_config else last_resort | fields)

    def _config_class(self, parameter: Parameter, fields: Mapping[str, Any]) -> type | None:
        if kind := self._annotated(parameter) or getattr(self._model, "config_class", None):
            return kind
        if is_dataclass_object(parameter.default):
            return type(parameter.default)
        if isinstance(parameter.default, Mapping) or "dict" in str(parameter.annotation).lower():
            return None
        kinds = list(self._classes.values())
        fits = {kind: len(named_parameters(kind).keys() & fields) for kind in kinds if is_dataclass(kind)}
        if any(fits.values()):
            return max(fits, key=fits.__getitem__)
        # With no saved config, the defaults of a plain class are all that there is.
        named_so = [kind for kind in kinds if is_named_as_config(kind)]
        return named_so[0] if len(named_so) == 1 and not self._has_config else None

    def _construct(self, kind: type, fields: Mapping[str, Any]) -> Any:
        positional, named = self._bound(kind, fields)
        config = kind(*positional, **named)
        if is_dataclass(kind):
            return config
        # A plain class may keep its defaults as attributes, or take them from its keyword arguments.
        self._read |= self._mentioned if takes_any(kind) else set(dir(config))
        for name in fields.keys() - named.keys():
            if hasattr(config, name) and not isinstance(getattr(kind, name, None), property):
                setattr(config, name, fields[name])
        return config

    def _bound(self, function: Callable[..., Any], fields: Mapping[str, Any]) -> Arguments:
        """The fields that `function` takes. A config often holds training settings too."""
        parameters = named_parameters(function)
        self._read.update(parameters)
        required = required_names(function)
        last_resort = {key: value for key, value in self._config.last_resort.items() if key in required}
        known = {**last_resort, **self._inferred, **fields}
        if missing := [name for name in required if name not in known]:
            raise LoadError(
                f"{function.__name__} needs {', '.join(missing)}, which the checkpoint does not record. "
                f"{how_to_give(*missing)}."
            )
        named = {name: known[name] for name in parameters if name in known}
        if takes_any(function):
            named |= {name: value for name, value in fields.items() if not name.startswith("_")}
        by_position = [each for each in parameters.values() if each.kind is Parameter.POSITIONAL_ONLY]
        return [named.pop(each.name, each.default) for each in by_position], named


def named_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {
        each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def required_names(function: Callable[..., Any]) -> list[str]:
    return [name for name, each in named_parameters(function).items() if each.default is each.empty]


def takes_any(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def is_setting(parameter: Parameter) -> bool:
    """Whether it is plainly a number or the like, and so no config."""
    is_scalar = any(parameter.annotation in (kind, kind.__name__) for kind in SCALARS)
    return is_scalar or parameter.name.endswith("size") or any(parameter.name in group for group in SYNONYMS)


def is_named_as_config(kind: type) -> bool:
    return kind.__name__.endswith(("Config", "Args"))


def is_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind)


def is_dataclass_object(value: object) -> bool:
    return dataclasses.is_dataclass(type(value))


def as_mapping(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    return {name: value for name, value in inspect.getmembers(config) if not name.startswith("_")}


def user_classes(model: type) -> list[type]:
    """The candidate config classes in the user's imported modules. Those of the model's module come last."""
    package = model.__module__.partition(".")[0]
    return [
        kind
        for module in (*user_modules(model), sys.modules[model.__module__])
        for kind in vars(module).values()
        if isinstance(kind, type)
        and kind.__module__.startswith(f"{package}.")
        and not issubclass(kind, nn.Module)
    ]


def rebuilt(value: Any, classes: Mapping[str, type]) -> Any:
    """Stand-ins become the user's dataclasses of the same names. No other class is ever called."""
    if isinstance(value, list | tuple):
        return type(value)(rebuilt(item, classes) for item in value)
    if not isinstance(value, dict | StandIn):
        return value
    saved = value if isinstance(value, dict) else vars(value)
    fields = Attributes({key: rebuilt(item, classes) for key, item in saved.items()})
    kind = classes.get(type(value).__name__)
    if not kind or not dataclasses.is_dataclass(kind):
        return fields
    names = (field.name for field in dataclasses.fields(kind))
    fields.update(zip(names, fields.pop("unnamed_fields", ()), strict=False))
    # As unpickling does it: `__post_init__` has had its effect already.
    config = object.__new__(kind)
    for name, item in fields.items():
        object.__setattr__(config, name, item)
    return config

"""Turns a checkpoint's config into the arguments that a user's class expects."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from engine.loading.pickles import StandIn

CONFIG_NAMES = ("config", "cfg", "args", "params", "hparams", "conf")


class Attributes(dict[str, Any]):
    """Stands in for a config whose class cannot be found. It can be read as a dict or as an object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the checkpoint's config has no {name}")
        return self[name]


def arguments_for(
    model: type[nn.Module], config: Mapping[str, Any] | StandIn
) -> tuple[list[Any], dict[str, Any]]:
    """A class takes either one config object, or the config's keys by name."""
    classes = {kind.__name__: kind for kind in user_classes(model)}
    built = rebuilt(config, classes)
    fields = built if isinstance(built, Mapping) else dict(inspect.getmembers(built))
    first = next(iter(inspect.signature(model).parameters.values()), None)
    if (
        not first
        or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        or first.name in fields
    ):
        return [], accepted(model, fields)
    annotated = classes.get(
        getattr(first.annotation, "__name__", None) or str(first.annotation).split(" |")[0]
    )
    if first.default is not first.empty and not annotated and first.name not in CONFIG_NAMES:
        return [], accepted(model, fields)
    if not isinstance(built, Mapping):
        return [built], {}
    fitting = [kind for kind in classes.values() if dataclasses.is_dataclass(kind) and accepted(kind, fields)]
    if kind := annotated or max(fitting, key=lambda each: len(accepted(each, fields)), default=None):
        return [construct(kind, fields)], {}
    return [Attributes(fields)], {}


def user_classes(model: type) -> Iterator[type]:
    """The candidate config classes in the user's imported modules. Those of the model's module come last."""
    package = model.__module__.partition(".")[0]
    names = [name for name in sys.modules if name.startswith(f"{package}.")]
    for name in [*names, model.__module__]:
        for kind in vars(sys.modules[name]).values():
            if (
                isinstance(kind, type)
                and kind.__module__.startswith(f"{package}.")
                and not issubclass(kind, nn.Module)
            ):
                yield kind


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


def construct(kind: type, fields: Mapping[str, Any]) -> Any:
    taken = accepted(kind, fields)
    config = kind(**taken)
    for name in fields.keys() - taken.keys():  # for a class that keeps its defaults as attributes
        if hasattr(config, name) and not dataclasses.is_dataclass(kind):
            setattr(config, name, fields[name])
    return config


def accepted(function: Callable[..., Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that `function` takes as arguments. A config often holds training settings too."""
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        name: value for name, value in fields.items() if name in parameters or (takes_any and name[0] != "_")
    }

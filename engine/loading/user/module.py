"""Builds a user's own `nn.Module`, and loads a checkpoint's weights into it."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engine.errors import LoadError
from engine.loading.checkpoint import UserNetwork
from engine.loading.user.arguments import arguments_for
from engine.loading.user.importer import import_user_file
from engine.models.families.hyperparameters import CONTEXT
from engine.models.families.layouts import BUFFERS
from engine.models.weights import check_parameters, name_some

CONFIG_NAMES = ("config", "cfg", "args", "params")  # under which a module keeps its config


def build_module(network: UserNetwork, model_class: str) -> tuple[nn.Module, int | None]:
    """Returns the module, in eval mode, and its context window if it declares one."""
    kind = find_class(model_class)
    with user_code_errors(f"Building {kind.__name__} from the checkpoint's config"):
        positional, named = arguments_for(kind, network.config)
        module = kind(*positional, **named)
    load_weights(module, {name: tensor.read() for name, tensor in network.tensors.items()})
    check_parameters(module)
    module.eval()
    return module, window_of([network.config, *positional, *named.values(), module])


def find_class(given: str) -> type[nn.Module]:
    file, _, name = given.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise LoadError("--model-class takes a file and a class, as in model.py:GPT.")
    if not (path := Path(file).expanduser()).is_file():
        raise LoadError(f"There is no file {file}. Check --model-class.")
    with user_code_errors(f"Importing {file}"):
        module = import_user_file(path)
    kinds = {
        key: kind
        for key, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, nn.Module)
    }
    if name not in kinds:
        raise LoadError(f"{file} has no nn.Module called {name}. It has: {', '.join(kinds) or 'none'}.")
    return kinds[name]


@contextmanager
def user_code_errors(action: str) -> Iterator[None]:
    """Turns a fault in the user's code into one line that says where it is."""
    try:
        yield
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f"{f.f_code.co_filename}, line {line}"
            for f, line in frames
            if "user_code_" in f.f_globals.get("__name__", "")
        ]
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise LoadError(f"{action} failed{f' at {places[-1]}' if places else ''}: {cause}.") from None


def load_weights(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    way_out = f"Check that the checkpoint belongs to {type(module).__name__}."
    own = module.state_dict()
    filled = {own[name].data_ptr() for name in own.keys() & state.keys()}  # tied weights may be saved once
    if missing := [
        name for name in own if own[name].data_ptr() not in filled and not re.search(BUFFERS, name)
    ]:
        raise LoadError(f"The weights lack the tensor {name_some(missing)}. {way_out}")
    if unexpected := [name for name in state if name not in own and not re.search(BUFFERS, name)]:
        raise LoadError(f"The weights hold an unexpected tensor, {name_some(unexpected)}. {way_out}")
    if misshapen := [name for name in own.keys() & state.keys() if own[name].shape != state[name].shape]:
        raise LoadError(f"The class has another shape for the tensor {name_some(misshapen)}. {way_out}")
    module.load_state_dict(state, strict=False)


def settings_on(module: nn.Module) -> dict[str, Any]:
    """The numbers and texts that a module and its config hold, which include the class's own defaults."""
    holders = [module, *(getattr(module, name, None) for name in CONFIG_NAMES)]
    tables = [each if isinstance(each, Mapping) else getattr(each, "__dict__", {}) for each in holders]
    return {
        key: value for table in tables for key, value in table.items() if isinstance(value, int | float | str)
    }


def window_of(holders: list[Any]) -> int | None:
    holders += [getattr(holders[-1], name, None) for name in CONFIG_NAMES]
    for name in CONTEXT:
        for holder in holders:
            value = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
            if isinstance(value, int) and value > 1:
                return value
    return None

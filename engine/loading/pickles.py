"""Reads pickles without running or importing anything that they name."""

import errno
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from engine.errors import LoadError


class StandIn:
    """Takes the place of any class or function that a checkpoint names. It only keeps the data."""

    def __new__(cls, *_: object) -> "StandIn":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        # A class with slots saves a pair of dicts, and a frozen one only a list of values.
        for fields in state if isinstance(state, tuple) else (state,):
            if isinstance(fields, dict):
                vars(self).update(fields)
            elif isinstance(fields, list):
                self.unnamed_fields = fields


def stand_in(name: str) -> type[StandIn]:
    module, _, own_name = name.rpartition(".")
    return type(own_name, (StandIn,), {"__module__": module})


def read_torch_file(path: Path) -> Any:
    """Tensors are mapped, not read, so an optimiser's state costs nothing."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        names = get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with (
            safe_globals([(stand_in(name), name) for name in names]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        cause = re.search(r"GLOBAL \S+|Unsupported operand \d+|Can only .*", str(error))
        raise LoadError(
            f"{path} holds more than plain data{f' ({cause[0]})' if cause else ''}, and code is never run "
            "from a checkpoint. Save only its weights and its config, with torch.save's defaults."
        ) from None
    except OSError as error:
        if error.errno != errno.EINVAL:  # which is what seeking in a cut-off archive gives
            raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:  # torch raises whatever its reader runs into
        pass
    raise LoadError(f"{path} is cut off or damaged. Copy or save it again.")


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and code is never run from a pickle")


def read_plain_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return PlainUnpickler(file).load()

"""Reads pickles without running or importing anything that they name."""

import errno
import pickle
import re
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from engine.errors import LoadError
from engine.loading.files.versions import StableFile
from engine.models.stored_tensor import StoredTensor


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


def fields_of(config: object) -> Mapping[str, Any]:
    """Of a config that was saved as a dict or as an object."""
    if isinstance(config, StandIn):
        return vars(config)
    return config if isinstance(config, dict) else {}


def stand_in(name: str) -> type[StandIn]:
    module, _, own_name = name.rpartition(".")
    return type(own_name, (StandIn,), {"__module__": module})


class TorchFile:
    """What `torch.save` wrote. Its tensors are read on demand, so an optimiser's state costs nothing."""

    def __init__(self, path: Path) -> None:
        self._file = StableFile(path)
        with self._file.reading():
            self.content = load_without_data(path)

    def stored(self, tensor: Tensor) -> StoredTensor:
        return StoredTensor(tuple(tensor.shape), partial(self._read, tensor))

    def with_data(self, value: Any) -> Any:
        """A part of the content, with every tensor in it read."""
        if isinstance(value, Tensor):
            return self._read(value)
        if isinstance(value, StandIn):
            vars(value).update(self.with_data(vars(value)))
        elif isinstance(value, dict):
            return {key: self.with_data(item) for key, item in value.items()}
        elif type(value) in (list, tuple):
            return type(value)(map(self.with_data, value))
        return value

    def _read(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor.detach()
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        # The tensor may be a view of a larger storage, so only the stretch that it covers is read.
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        # Despite its name, torch's notes on serialisation document this attribute.
        storage_start = cast(int, tensor.untyped_storage()._checkpoint_offset)
        start = storage_start + int(tensor.storage_offset()) * tensor.itemsize
        content = self._file.read_bytes(start, (last + 1) * tensor.itemsize)
        return torch.from_numpy(content).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def load_without_data(path: Path) -> Any:
    """The tensors are on the meta device, where torch notes their place in the file.

    Files from before torch 1.6 are not archives, and are read whole.
    """
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        names = get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with (
            safe_globals([(stand_in(name), name) for name in names]),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location="meta" if is_zip else "cpu", weights_only=True)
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

"""The files that a watched path may stand for, going by their names alone."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from engine.loading.adapters.config import ADAPTER_CONFIG
from engine.loading.files.folder import INDEX_SUFFIX
from engine.loading.files.versions import Snapshot, version_of
from engine.options import EngineOptions

WEIGHTS = re.compile(r"\.(safetensors|gguf|pt|pth|ckpt|bin|tar|lora)$")
# What a trainer saves beside the weights only to resume from.
TRAINING_STATE = re.compile(r"optim(izer)?[._]|(scheduler|scaler|training_args)\.|rng_state")
# The small files that a loader may read. A trainer's logs change all the time, and are left out.
DESCRIPTIONS = re.compile(
    r"(config|tokenizer|_tokens|tok[0-9]|meta|vocab|merges|template|index|trainer_state|args|param).*"
    r"\.(json|yaml|yml|txt|pkl|model|jinja)$"
)
SHARD = re.compile(r"-[0-9]+-of-([0-9]+)\.")
NUMBERED = re.compile(r"((?:model|checkpoint|ckpt|step|iter|epoch)[-_]?)([0-9]+)(\.[a-z]+)?")
# nanochat's weights lie two folders below the one that names its run.
FOLDER_DEPTH = 2


class Series:
    """A file or folder such as `model_000100.pt` or `checkpoint-500`, and the later ones that appear."""

    def __init__(self, start: Path) -> None:
        self.start = start
        self._highest_at_start = max(self._members(), default=0)

    @staticmethod
    def of(path: Path) -> "Series | None":
        return Series(path) if NUMBERED.fullmatch(path.name) else None

    def newest(self) -> Path:
        members = self._members()
        highest = max(members, default=0)
        return members[highest] if highest > self._highest_at_start else self.start

    def _members(self) -> dict[int, Path]:
        own = NUMBERED.fullmatch(self.start.name)
        assert own
        names = (NUMBERED.fullmatch(entry.name) for entry in entries(self.start.parent))
        return {
            int(name[2]): self.start.with_name(name[0])
            for name in names
            if name and name.group(1, 3) == own.group(1, 3)
        }


def local_paths(options: EngineOptions) -> list[Path]:
    """Of the model and its adapters, those that are not on the hub."""
    paths = (Path(name).expanduser() for name in (options.model, *options.adapter))
    return [path for path in paths if path.exists()]


def snapshot_of(paths: Iterable[Path]) -> Snapshot:
    files = {absolute(file) for path in paths for file in files_of(path)}
    return {file: version for file in files if (version := version_of(file))}


def absolute(path: Path) -> Path:
    """Links are kept, since a trainer may point one at each new checkpoint."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def files_of(path: Path) -> Iterator[Path]:
    if os.path.isdir(path):  # noqa: PTH112
        yield from files_under(path, FOLDER_DEPTH)
        return
    yield path
    # Other weights beside a named file are other checkpoints, unless it only stands for them.
    stands_for_others = SHARD.search(path.name) or path.name.endswith((INDEX_SUFFIX, ADAPTER_CONFIG))
    for file in files_under(path.parent, depth=0):
        if stands_for_others or not WEIGHTS.search(file.name):
            yield file


def files_under(folder: Path, depth: int) -> Iterator[Path]:
    visible = [entry for entry in entries(folder) if not entry.name.startswith(".")]
    weights = {
        each.name for each in visible if WEIGHTS.search(each.name) and not TRAINING_STATE.match(each.name)
    }
    sidecars = {WEIGHTS.sub(".json", name) for name in weights}
    for entry in visible:
        if entry.name in weights or entry.name in sidecars or DESCRIPTIONS.search(entry.name):
            yield Path(entry.path)
        elif depth and is_folder(entry):
            yield from files_under(Path(entry.path), depth - 1)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A trainer may delete a folder at any moment."""
    with suppress(OSError), os.scandir(folder) as found:
        return list(found)
    return []


def is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False

"""Between the saves of two shards, every file is whole, but together they are no model."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from engine.errors import LoadError
from engine.loading.files.saves import SHARD
from engine.loading.files.versions import Snapshot, changed, version_of


class UnfinishedSave(LoadError):
    """The checkpoint may load once the trainer has written the rest of it."""


class Shards:
    """Remembers the last save of each sharded checkpoint that was seen whole."""

    def __init__(self, whole: Snapshot) -> None:
        self._whole = dict(whole)

    def check_one_save(self, now: Snapshot) -> None:
        rewritten = changed(self._whole, now)
        for shards in shard_sets(now):
            if shards & rewritten and (behind := shards - rewritten):
                raise UnfinishedSave(f"{min(behind)} has not been saved again, as the other shards have.")

    def note_finished_saves(self, now: Snapshot) -> None:
        """Without this, half of the next save would pass for the rest of one that was never loaded."""
        rewritten = changed(self._whole, now)
        for shards in shard_sets(now):
            if shards <= rewritten and is_finished(shards, now):
                self._whole |= {path: now[path] for path in shards}


def shard_sets(paths: Iterable[Path]) -> list[set[Path]]:
    by_checkpoint = defaultdict[tuple[Path, str], set[Path]](set)
    for path in paths:
        if SHARD.search(path.name):
            by_checkpoint[path.parent, SHARD.sub(r"-of-\1.", path.name)].add(path)
    return list(by_checkpoint.values())


def is_finished(shards: set[Path], versions: Snapshot) -> bool:
    """Whether all the shards are there, and none was cut off at these versions."""
    from engine.loading.files.tensors import open_weights  # it imports torch

    if len(shards) != int(SHARD.findall(min(shards).name)[0]):
        return False
    try:
        open_weights(sorted(shards))
    except LoadError:
        return False
    return all(version_of(path) == versions[path] for path in shards)

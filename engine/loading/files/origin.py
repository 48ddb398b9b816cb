"""Tells one version of a model's files from another, without reading them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# What lies beside the weights may change them as they load, as a LoRA's alpha does.
SETTINGS_FILES = ("*.json", "*.yaml")


class Origin(NamedTuple):
    name: str  # it stays when the files are saved again, so that the new version replaces the old in a cache
    version: str

    @classmethod
    def of(cls, files: Sequence[Path], details: str) -> "Origin | None":
        """The change time is included, because a copy may keep a file's size and modification time."""
        folders = {path.parent for path in files}
        try:
            settings = sorted(
                path for folder in folders for kind in SETTINGS_FILES for path in folder.glob(kind)
            )
            statuses = [path.stat() for path in (*files, *settings)]
        except OSError:
            return None
        versions = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
        return cls(f"{[path.resolve() for path in files]} {details}", str(versions)) if files else None

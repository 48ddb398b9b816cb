"""Tells whether a file has been written to."""

from pathlib import Path

Version = tuple[int, int, int]
Snapshot = dict[Path, Version]


def version_of(path: Path) -> Version | None:
    """It differs after a write, and after another file has been moved or linked into this one's place."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def changed(before: Snapshot, after: Snapshot) -> set[Path]:
    """The files that are new or rewritten. An old checkpoint that has been deleted is no reason to load."""
    return {path for path, version in after.items() if before.get(path) != version}

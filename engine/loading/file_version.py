"""Tells whether a file has been written to."""

from pathlib import Path

Version = tuple[int, int, int]


def version_of(path: Path) -> Version | None:
    """It differs after a write, and after another file has been moved or linked into this one's place."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns

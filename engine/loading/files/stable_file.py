"""Reads a checkpoint that a trainer may be writing to at the same time.

No checkpoint is ever memory-mapped, because touching a page that a truncation has removed kills the process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy
from numpy.typing import NDArray

from engine.errors import LoadError
from engine.loading.files.versions import version_of


class StableFile:
    """Everything that is read through it comes from one version of the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._first_version = version_of(self.path)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """If the file has changed, that is the error, whatever the reader made of it."""
        try:
            yield
        finally:
            if version_of(self.path) != self._first_version:
                raise LoadError(
                    f"{self.path} changed while it was loading. Start again once it has been saved."
                ) from None

    def read_bytes(self, offset: int, count: int) -> NDArray[numpy.uint8]:
        with self.reading():
            content = numpy.fromfile(self.path, numpy.uint8, count, offset=offset)
        if len(content) < count:
            raise LoadError(f"{self.path} is cut off or damaged. Copy or save it again.")
        return content

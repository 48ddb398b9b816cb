"""A batch's lines, and where the result of each one is. It is kept on disk, so a file may be of any size."""

import sqlite3
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec.structs import asdict

from app.batch.lines import ID_PREFIX, CustomId, names_in, request_lines
from app.config.settings import SERVER_WIDE, Settings

# A resumed run may change these settings, since they affect how the work is done and not its results.
MAY_CHANGE = (
    *SERVER_WIDE, "device", "instruction_set", "gpu_kernels", "max_batch", "max_queue", "draft_tokens",
    "draft_model", "stall_seconds", "cache_mb", "weights_cache", "weights_cache_mb", "idle_seconds", "watch",
)  # fmt: skip
# Where nothing is truncated, these only decide which lines fit.
OF_ROOM = ("context", "overflow")

SCHEMA = """
CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT, first_number INTEGER, text BLOB);
CREATE TABLE results (number INTEGER PRIMARY KEY, offset INTEGER, failed INTEGER);
CREATE TABLE copies (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TABLE custom_ids (custom_id TEXT PRIMARY KEY, first_number INTEGER) WITHOUT ROWID;
CREATE TABLE earlier_ids (id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
CREATE TABLE models (name TEXT PRIMARY KEY) WITHOUT ROWID;
"""


def fingerprints(settings: Settings) -> list[bytes]:
    """The fingerprint of this run's settings, and then that of another run whose results it may keep."""
    without_room = fingerprint(settings, (*MAY_CHANGE, *OF_ROOM))
    with_room = fingerprint(settings, MAY_CHANGE)  # results of format 1 always have this one
    overflows = (settings.overflow, *(entry.own.get("overflow") for entry in settings.models))
    return [with_room, without_room] if "truncate" in overflows else [without_room, with_room]


def fingerprint(settings: Settings, left_out: tuple[str, ...]) -> bytes:
    """Settings at their defaults are left out too, so a release that adds one can resume an older run."""

    def counted(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in left_out}

    defaults = asdict(Settings())
    given = {name: value for name, value in asdict(settings).items() if value != defaults[name]}
    given["models"] = [counted(entry.own) for entry in settings.models]
    return msgspec.json.encode(counted(given), order="sorted")


class Line(NamedTuple):
    number: int
    id: str
    first_number: int  # of the first line that has its custom_id
    text: bytes


class Tally(NamedTuple):
    lines: int
    done: int
    failed: int


class LineIndex:
    def __init__(self, requests: BinaryIO, settings: Settings) -> None:
        self._fingerprints = fingerprints(settings)
        self._database = sqlite3.connect("")  # SQLite's name for a temporary file
        self._database.executescript(SCHEMA)
        for number, text in request_lines(requests):
            self._add(number, text)

    def close(self) -> None:
        self._database.close()

    def number_of(self, line_id: str) -> int | None:
        """The number of the line whose result an earlier run may have written with this id."""
        found = self._database.execute("SELECT number FROM earlier_ids WHERE id = ?", [line_id]).fetchone()
        return found[0] if found else None

    def names_model(self, name: str) -> bool:
        return self._database.execute("SELECT 1 FROM models WHERE name = ?", [name]).fetchone() is not None

    def record(self, number: int, offset: int, failed: bool) -> None:
        self._database.execute("REPLACE INTO results VALUES (?, ?, ?)", (number, offset, failed))

    def unanswered(self) -> Iterator[Line]:
        query = """
            SELECT * FROM lines WHERE number > ? AND number NOT IN (SELECT number FROM results)
            ORDER BY number LIMIT 1
        """
        number = 0
        while row := self._database.execute(query, [number]).fetchone():
            yield Line(*row)
            number = row[0]

    def offsets(self) -> Iterator[int]:
        """The results' offsets in their file, in the order of their requests."""
        return (offset for [offset] in self._database.execute("SELECT offset FROM results ORDER BY number"))

    def tally(self) -> Tally:
        query = "SELECT (SELECT count(*) FROM lines), count(*), coalesce(sum(failed), 0) FROM results"
        return Tally(*self._database.execute(query).fetchone())

    def _add(self, number: int, text: bytes) -> None:
        # The line's number has no part in its id, so lines may be added, moved or mended between runs.
        digests = [sha256(fingerprint + text).hexdigest()[:32] for fingerprint in self._fingerprints]
        names = names_in(text)
        line = Line(number, self._id_of(digests[0]), self._first_with(names.custom_id, number), text)
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?)", line)
        if line.first_number != number:
            return  # it fails as a duplicate, so it can keep no earlier result
        ids = [(ID_PREFIX + digest, number) for digest in digests]
        self._database.executemany("INSERT OR IGNORE INTO earlier_ids VALUES (?, ?)", ids)
        if names.model:
            self._database.execute("INSERT OR IGNORE INTO models VALUES (?)", [names.model])

    def _id_of(self, digest: str) -> str:
        counting = "INSERT INTO copies VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET count = count + 1"
        self._database.execute(counting, [digest])
        [copy] = self._database.execute("SELECT count FROM copies WHERE digest = ?", [digest]).fetchone()
        return f"{ID_PREFIX}{digest}" if copy == 1 else f"{ID_PREFIX}{digest}_{copy}"

    def _first_with(self, custom_id: CustomId, number: int) -> int:
        key = repr(custom_id)
        self._database.execute("INSERT OR IGNORE INTO custom_ids VALUES (?, ?)", (key, number))
        query = "SELECT first_number FROM custom_ids WHERE custom_id = ?"
        first: int = self._database.execute(query, [key]).fetchone()[0]
        return first

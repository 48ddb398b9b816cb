"""The SQLite file: created on first use, migrated when it is opened, and private to its owner."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from app.errors import ApiError, StartupError

log = logging.getLogger("rushlight.history")
FILE_NAME = "history.sqlite3"
# Each takes the schema from its own index to the next version. A released one is never changed.
MIGRATIONS = [
    """
    CREATE TABLE conversations (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, used_at REAL NOT NULL, body BLOB NOT NULL
    );
    CREATE TABLE responses (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, used_at REAL NOT NULL, body BLOB NOT NULL,
        previous_id TEXT, conversation_id TEXT, conversation_end INTEGER
    );
    CREATE TABLE items (
        place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL, owner TEXT NOT NULL, body BLOB NOT NULL,
        conversation_id TEXT REFERENCES conversations ON DELETE CASCADE,
        response_id TEXT REFERENCES responses ON DELETE CASCADE
    );
    CREATE INDEX conversations_by_use ON conversations (used_at);
    CREATE INDEX responses_by_use ON responses (used_at);
    CREATE INDEX responses_by_previous ON responses (previous_id);
    CREATE INDEX items_by_id ON items (id);
    CREATE INDEX items_by_conversation ON items (conversation_id);
    CREATE INDEX items_by_response ON items (response_id)
    """,
]
# A commit is on the disk when it returns, and what is deleted is overwritten.
PRAGMAS = ("synchronous = EXTRA", "secure_delete = ON", "foreign_keys = ON")
BUSY_SECONDS = 10


class Database:
    """Any thread may call, and all calls block. Several processes may share the file."""

    def __init__(self, folder: Path, retention_days: float) -> None:
        self.path = folder / FILE_NAME
        self._retention_seconds = retention_days * 24 * 3600
        self._lock = threading.Lock()

    def check(self) -> None:
        """So that a file that cannot be used is reported at start-up."""
        try:
            with self._transaction(creates=False):
                pass
        except (sqlite3.Error, OSError) as error:
            raise StartupError(f"Cannot use {self.path}: {error}. Check --data-dir.") from None

    def forget_expired(self) -> None:
        with self.transaction(creates=False):
            pass

    @contextmanager
    def transaction(self, creates: bool = True) -> Iterator[sqlite3.Connection]:
        """Unless it `creates` the file, a missing one reads as empty."""
        try:
            with self._transaction(creates) as connection:
                yield connection
        except (sqlite3.Error, OSError) as error:
            log.error("The history in %s cannot be used: %s", self.path, error)
            message = "The server cannot use its stored history. Its log has the cause."
            raise ApiError(message, status=500, code="storage_failed") from error

    @contextmanager
    def _transaction(self, creates: bool) -> Iterator[sqlite3.Connection]:
        with self._lock, self._connect(creates) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            migrate(connection)
            for table in ("responses", "conversations") if self._retention_seconds else ():
                connection.execute(
                    f"DELETE FROM {table} WHERE used_at < ?", [time.time() - self._retention_seconds]
                )
            yield connection

    def _connect(self, creates: bool) -> AbstractContextManager[sqlite3.Connection]:
        # Anew each time, so that erasing the file takes effect at once.
        if creates and not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(mode=0o600)
        connection = sqlite3.connect(
            self.path if self.path.exists() else ":memory:", BUSY_SECONDS, isolation_level=None
        )
        for pragma in PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return closing(connection)


def migrate(connection: sqlite3.Connection) -> None:
    [version] = connection.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise sqlite3.DatabaseError(f"it was written by a later release, in format {version}")
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        # `executescript` would commit first, and a migration must be all or nothing.
        for statement in script.split(";"):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {number}")

"""One API key's responses, conversations and their items. Every query is limited to that owner.

Their JSON is stored as it is given, and is never parsed here.
"""

import sqlite3
import time
from collections.abc import Iterable
from typing import NamedTuple

from app.errors import ApiError
from app.history.database import Database

CHAIN = """
    WITH RECURSIVE chain AS (
        SELECT id, previous_id, conversation_id, conversation_end FROM responses WHERE id = ? AND owner = ?
        UNION SELECT r.id, r.previous_id, r.conversation_id, r.conversation_end
        FROM responses r JOIN chain ON r.id = chain.previous_id
    ) SELECT id, conversation_id, conversation_end FROM chain
"""


class Record(NamedTuple):
    id: str
    body: bytes


class Past(NamedTuple):
    """What a new response follows."""

    items: list[bytes]
    previous_id: str | None = None
    conversation_id: str | None = None
    conversation_end: int | None = None  # the place of the conversation's last item


def not_found(kind: str, given: str, param: str | None = None) -> ApiError:
    message = (
        f"There is no {kind} {given[:100]!r}. It may have been deleted, have expired, or not been stored."
    )
    return ApiError(message, status=404, param=param, code="not_found")


class Store:
    def __init__(self, database: Database, owner: str) -> None:
        self._database, self._owner = database, owner

    def check_writable(self) -> None:
        """Fail before a reply is generated, if it could not be stored."""
        with self._database.transaction():
            pass

    def after_response(self, response_id: str) -> Past:
        with self._database.transaction(creates=False) as sql:
            if not (chain := sql.execute(CHAIN, [response_id, self._owner]).fetchall()):
                raise not_found("response", response_id, "previous_response_id")
            _, conversation_id, end = chain[-1]
            rows = sql.execute(
                "SELECT body FROM items WHERE conversation_id = ? AND place <= ? ORDER BY place",
                [conversation_id, end],
            ).fetchall()
            sql.execute("UPDATE conversations SET used_at = ? WHERE id = ?", [time.time(), conversation_id])
            for each, _, _ in reversed(chain):
                rows += sql.execute("SELECT body FROM items WHERE response_id = ? ORDER BY place", [each])
                # A conversation that goes on must not lose its beginning.
                sql.execute("UPDATE responses SET used_at = ? WHERE id = ?", [time.time(), each])
        return Past([body for (body,) in rows], previous_id=response_id)

    def after_conversation(self, conversation_id: str) -> Past:
        with self._database.transaction(creates=False) as sql:
            self._body(sql, "conversation", conversation_id, "conversation")
            rows = sql.execute(
                "SELECT place, body FROM items WHERE conversation_id = ? ORDER BY place", [conversation_id]
            ).fetchall()
        return Past([body for _, body in rows], None, conversation_id, rows[-1][0] if rows else 0)

    def item(self, item_id: str) -> bytes:
        with self._database.transaction(creates=False) as sql:
            return self._body(sql, "item", item_id, "input")

    def add_turn(self, response: Record | None, items: list[Record], past: Past) -> None:
        """This is one transaction, so that requests on one conversation never interleave their items."""
        with self._database.transaction() as sql:
            if response:
                row = [response.id, self._owner, time.time(), response.body, *past[1:]]
                sql.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                self._insert(sql, items, response_id=response.id)
            if past.conversation_id:
                self._append(sql, past.conversation_id, items)

    def response(self, response_id: str) -> bytes:
        with self._database.transaction(creates=False) as sql:
            return self._body(sql, "response", response_id)

    def delete_response(self, response_id: str) -> None:
        with self._database.transaction(creates=False) as sql:
            self._body(sql, "response", response_id)
            # Those that followed it now follow what it did.
            sql.execute(
                """UPDATE responses SET (previous_id, conversation_id, conversation_end) =
                (SELECT previous_id, conversation_id, conversation_end FROM responses WHERE id = :id)
                WHERE previous_id = :id""",
                {"id": response_id},
            )
            sql.execute("DELETE FROM responses WHERE id = ?", [response_id])

    def add_conversation(self, conversation: Record, items: list[Record]) -> None:
        with self._database.transaction() as sql:
            row = [conversation.id, self._owner, time.time(), conversation.body]
            sql.execute("INSERT INTO conversations VALUES (?, ?, ?, ?)", row)
            self._insert(sql, items, conversation_id=conversation.id)

    def conversation(self, conversation_id: str) -> bytes:
        with self._database.transaction(creates=False) as sql:
            return self._body(sql, "conversation", conversation_id)

    def delete_conversation(self, conversation_id: str) -> None:
        with self._database.transaction(creates=False) as sql:
            self._body(sql, "conversation", conversation_id)
            sql.execute("DELETE FROM conversations WHERE id = ?", [conversation_id])

    def add_items(self, conversation_id: str, items: list[Record]) -> None:
        with self._database.transaction(creates=False) as sql:
            if not self._append(sql, conversation_id, items):
                raise not_found("conversation", conversation_id)

    def delete_item(self, conversation_id: str, item_id: str) -> bytes:
        with self._database.transaction(creates=False) as sql:
            conversation = self._body(sql, "conversation", conversation_id)
            sql.execute("DELETE FROM items WHERE place = ?", [place_of(sql, conversation_id, item_id)])
        return conversation

    def items(self, conversation_id: str, after: str | None, limit: int, newest_first: bool) -> list[bytes]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        with self._database.transaction(creates=False) as sql:
            self._body(sql, "conversation", conversation_id)
            rows = sql.execute(
                f"""SELECT body FROM items WHERE conversation_id = :id
                AND (:after IS NULL OR place {beyond} :after) ORDER BY place {order} LIMIT :limit""",
                {
                    "id": conversation_id,
                    "after": place_of(sql, conversation_id, after) if after else None,
                    "limit": limit,
                },
            )
            return [body for (body,) in rows]

    def _body(self, sql: sqlite3.Connection, kind: str, given: str, param: str | None = None) -> bytes:
        row = sql.execute(
            f"SELECT body FROM {kind}s WHERE id = ? AND owner = ?", [given, self._owner]
        ).fetchone()
        if not row:
            raise not_found(kind, given, param)
        return bytes(row[0])

    def _append(self, sql: sqlite3.Connection, conversation_id: str, items: list[Record]) -> bool:
        """Returns whether the conversation is still there."""
        touch = "UPDATE conversations SET used_at = ? WHERE id = ? AND owner = ?"
        if found := sql.execute(touch, [time.time(), conversation_id, self._owner]).rowcount > 0:
            self._insert(sql, items, conversation_id=conversation_id)
        return found

    def _insert(
        self,
        sql: sqlite3.Connection,
        items: Iterable[Record],
        conversation_id: str | None = None,
        response_id: str | None = None,
    ) -> None:
        rows = ([item.id, self._owner, item.body, conversation_id, response_id] for item in items)
        sql.executemany("INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?)", rows)


def place_of(sql: sqlite3.Connection, conversation_id: str, item_id: str) -> int:
    row = sql.execute(
        "SELECT place FROM items WHERE id = ? AND conversation_id = ?", [item_id, conversation_id]
    ).fetchone()
    if not row:
        raise not_found("item", item_id)
    return int(row[0])

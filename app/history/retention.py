"""Erases what has not been used for its retention period.

Processes with different settings may share the file. So each row records the longest retention under which it
was stored or used, and a process erases only what has outlasted both that and its own.
"""

import math
from sqlite3 import Connection

USUAL_DAYS = 30
DAY_SECONDS = 24 * 3600

# A turn renews only the response that it follows. So an old response stays if a live one descends from it.
EXPIRE_RESPONSES = """
    WITH RECURSIVE expired AS (
        SELECT id FROM responses WHERE used_at < :cutoff AND used_at + retention_seconds < :now
    ), needed (id) AS (
        SELECT previous_id FROM responses WHERE previous_id IN expired AND id NOT IN expired
        UNION SELECT previous_id FROM responses JOIN needed USING (id) WHERE previous_id IS NOT NULL
    ) DELETE FROM responses WHERE id IN expired AND id NOT IN needed
"""
EXPIRE_CONVERSATIONS = (
    "DELETE FROM conversations WHERE used_at < :cutoff AND used_at + retention_seconds < :now"
)


def retention_seconds(days: float) -> float:
    """In the setting, 0 means for ever."""
    return days * DAY_SECONDS or math.inf


def expire(sql: Connection, now: float, own_retention: float) -> None:
    for statement in (EXPIRE_RESPONSES, EXPIRE_CONVERSATIONS):
        sql.execute(statement, {"now": now, "cutoff": now - own_retention})


def extend(sql: Connection, retention: float) -> None:
    """Keep all that is stored for at least this long."""
    for table in ("responses", "conversations"):
        sql.execute(f"UPDATE {table} SET retention_seconds = ?1 WHERE retention_seconds < ?1", [retention])

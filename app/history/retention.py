"""Erases what has not been used for the retention period."""

from sqlite3 import Connection

# A turn renews only the response that it follows. So an old response stays if a recent one descends from it.
EXPIRE_RESPONSES = """
    WITH RECURSIVE needed (id) AS (
        SELECT old.id FROM responses old JOIN responses child ON child.previous_id = old.id
        WHERE old.used_at < :cutoff AND child.used_at >= :cutoff
        UNION SELECT previous_id FROM responses JOIN needed USING (id) WHERE previous_id IS NOT NULL
    ) DELETE FROM responses WHERE used_at < :cutoff AND id NOT IN needed
"""


def expire(sql: Connection, cutoff: float) -> None:
    sql.execute(EXPIRE_RESPONSES, {"cutoff": cutoff})
    sql.execute("DELETE FROM conversations WHERE used_at < ?", [cutoff])

"""What is kept of a waiting job, so that it can be ordered and listed without a replay.

A row is deleted before its job gets another event, so it is never out of date.
"""

from typing import NamedTuple

from uemfs.model.describe import Info
from uemfs.model.query import Terms
from uemfs.store.database import Database, pack, unpack

_TABLE = (
    "CREATE TABLE IF NOT EXISTS compact_jobs"
    " (number INTEGER PRIMARY KEY, submitted REAL, likeness BLOB, held INTEGER, info BLOB)"
)


class Likeness(NamedTuple):
    """Jobs that agree in this differ, for the queue, only in their age."""

    user: str
    terms: Terms
    others: tuple[str | bool, ...] = ()  # whatever else their requests for nodes say


class CompactJobs:
    def __init__(self, database: Database) -> None:
        self._database = database
        database.write(_TABLE)

    def add(self, number: int, submitted: float, like: Likeness, held: bool, info: Info) -> None:
        sql = "REPLACE INTO compact_jobs VALUES (?, ?, ?, ?, ?)"
        self._database.write(sql, number, submitted, pack(like), held, pack(info))

    def remove(self, number: int) -> None:
        self._database.write("DELETE FROM compact_jobs WHERE number = ?", number)

    def info(self, number: int) -> Info | None:
        rows = self._database.read("SELECT info FROM compact_jobs WHERE number = ?", number)
        return unpack(rows[0][0], dict[str, str], f"job {number}") if rows else None

    def lines(self) -> dict[Likeness, list[tuple[float, int]]]:
        """Each one's submission and number, oldest first. A damaged row's job is left out."""
        groups: dict[bytes, list[tuple[float, int]]] = {}
        sql = "SELECT submitted, number, likeness FROM compact_jobs"
        for submitted, number, like in self._database.read(sql):
            groups.setdefault(like, []).append((submitted, number))
        found = ((unpack(like, Likeness, "a waiting job"), it) for like, it in groups.items())
        return {like: sorted(jobs) for like, jobs in found if like}

    def held(self) -> set[int]:
        return {it for (it,) in self._database.read("SELECT number FROM compact_jobs WHERE held")}

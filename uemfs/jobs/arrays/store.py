"""Which elements an array has made, and how they ended.

An element's row is written with its job's first events, so an index is never made twice. Its
status is written with its lines and its output's place. Once its index is to run again, its row
has no position.
"""

from collections.abc import Iterator
from typing import NamedTuple

from uemfs.store.database import Database, Statement

BATCH = 1000

_TABLES = (
    "CREATE TABLE IF NOT EXISTS elements"
    " (number INTEGER PRIMARY KEY, array INTEGER, position INTEGER, status INTEGER)",
    "CREATE INDEX IF NOT EXISTS elements_by_position ON elements (array, position, status)",
    "CREATE TABLE IF NOT EXISTS array_lines (array INTEGER, name TEXT, stop INTEGER, line BLOB,"
    " PRIMARY KEY (array, name, stop)) WITHOUT ROWID",
)


class ElementRow(NamedTuple):
    position: int
    number: int  # of its job
    status: int | None  # None until its end has been noted


def create_tables(database: Database) -> None:
    database.write_all([(sql, ()) for sql in _TABLES])


def erased_arrays(database: Database) -> list[int]:
    """Those whose elements have yet to follow them."""
    sql = "SELECT DISTINCT array FROM elements WHERE array NOT IN (SELECT number FROM jobs)"
    return [number for (number,) in database.read(sql)]


class ArrayStore:
    def __init__(self, database: Database, array: int) -> None:
        self._database, self._array = database, array

    def adding(self, number: int, position: int) -> Statement:
        return "INSERT INTO elements VALUES (?, ?, ?, NULL)", (number, self._array, position)

    def setting_status(self, number: int, status: int | None) -> Statement:
        return "UPDATE elements SET status = ? WHERE number = ?", (status, number)

    def adding_line(self, name: str, stop: int, line: bytes) -> Statement:
        return "INSERT INTO array_lines VALUES (?, ?, ?, ?)", (self._array, name, stop, line)

    def at(self, position: int) -> ElementRow | None:
        return next(iter(self._rows("position = ?", position)), None)

    def unended(self) -> list[ElementRow]:
        return self._rows("position >= 0 AND status IS NULL")

    def first_failure(self) -> ElementRow | None:
        return next(iter(self._rows("position >= 0 AND status ORDER BY position LIMIT 1")), None)

    def batch_from(self, position: int, count: int = BATCH) -> list[ElementRow]:
        return self._rows("position >= ? ORDER BY position LIMIT ?", position, count)

    def batches(self) -> Iterator[list[ElementRow]]:
        position = 0
        while rows := self.batch_from(position):
            yield rows
            position = rows[-1].position + 1

    def counts(self) -> tuple[int, int]:
        """How many have succeeded, and how many have failed."""
        sums = "total(status = 0), total(status != 0)"
        sql = f"SELECT {sums} FROM elements WHERE array = ? AND position >= 0"
        ((done, failed),) = self._database.read(sql, self._array)
        return int(done), int(failed)

    def forget_ended(self, only_failed: bool, first: int, stop: int) -> None:
        """Have the positions in that range made again."""
        which = "status != 0" if only_failed else "status IS NOT NULL"
        where = f"array = ? AND position >= ? AND position < ? AND {which}"
        sql = f"UPDATE elements SET position = NULL WHERE {where}"
        self._database.write(sql, self._array, first, stop)

    def size(self, name: str) -> int:
        sql = "SELECT coalesce(max(stop), 0) FROM array_lines WHERE array = ? AND name = ?"
        return int(self._database.read(sql, self._array, name)[0][0])

    def text(self, name: str, offset: int, count: int) -> bytes:
        where = "array = ? AND name = ? AND stop > ?"
        sql = f"SELECT stop, line FROM array_lines WHERE {where} ORDER BY stop LIMIT ?"
        rows = self._database.read(sql, self._array, name, offset, min(count, 4 * BATCH))
        start = rows[0][0] - len(rows[0][1]) if rows else offset
        return b"".join(line for _, line in rows)[offset - start :][:count]

    def some_numbers(self) -> list[int]:
        """Of any of its elements, also those that were replaced."""
        sql = "SELECT number FROM elements WHERE array = ? LIMIT ?"
        return [number for (number,) in self._database.read(sql, self._array, BATCH)]

    def delete(self, numbers: list[int]) -> None:
        sql = "DELETE FROM elements WHERE number = ?"
        self._database.write_all([(sql, (number,)) for number in numbers])

    def delete_lines(self) -> None:
        self._database.write("DELETE FROM array_lines WHERE array = ?", self._array)

    def _rows(self, condition: str, *parameters: object) -> list[ElementRow]:
        sql = f"SELECT position, number, status FROM elements WHERE array = ? AND {condition}"
        return list(map(ElementRow._make, self._database.read(sql, self._array, *parameters)))

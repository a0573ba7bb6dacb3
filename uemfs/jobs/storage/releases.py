"""Which jobs this home has released, so that it can tell them from those it never heard of.

They are stored as ranges of numbers, in each of which all succeeded or none did.
"""

from uemfs.store.database import Database, Statement


class Releases:
    def __init__(self, database: Database, newest_stored: int) -> None:
        self._database = database
        if not database.has_table("releases"):
            table = "CREATE TABLE releases (first INTEGER PRIMARY KEY, stop INTEGER, done INTEGER)"
            earlier = newest_stored, database.setting("next_job", int, 1) - 1
            database.write_all([(table, ()), database.saving("before_releases", earlier)])
        # Before the table was made, jobs were given numbers up to the first, or perhaps the second.
        self._untracked, self._counted = database.setting(
            "before_releases", tuple[int, int], (0, 0)
        )

    def has(self, number: int) -> bool:
        """Of a job that is not stored."""
        return number <= self._untracked or self._done(number) is not None

    def has_succeeded(self, number: int) -> bool:
        return bool(self._done(number))

    def has_failed(self, number: int) -> bool | None:
        """None if it is not known how that one ended."""
        return None if (done := self._done(number)) is None else not done

    def highest(self, at_most: int) -> int:
        return max([self._counted, *(stop - 1 for _, stop, _ in self._up_to(at_most, 1))])

    def adding(self, number: int, is_done: bool) -> list[Statement]:
        """To be written with the deletion of that job."""
        first, stop, statements = number, number + 1, list[Statement]()
        for its_first, its_stop, done in self._up_to(number + 1, 2):
            if its_first <= number < its_stop:
                return []
            if done == is_done and its_stop == number:
                first = its_first
            elif done == is_done and its_first == number + 1:
                stop = its_stop
                statements.append(("DELETE FROM releases WHERE first = ?", (its_first,)))
        return [*statements, ("REPLACE INTO releases VALUES (?, ?, ?)", (first, stop, is_done))]

    def _done(self, number: int) -> int | None:
        return next((done for _, stop, done in self._up_to(number, 1) if number < stop), None)

    def _up_to(self, number: int, count: int) -> list[tuple[int, int, int]]:
        sql = "SELECT first, stop, done FROM releases WHERE first <= ? ORDER BY first DESC LIMIT ?"
        return self._database.read(sql, number, count)

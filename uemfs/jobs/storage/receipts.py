"""Which job each recent submission made, for a client that lost its connection before the answer.

They are kept at the client's server, and outlast their jobs.
"""

import errno
import time

from uemfs.store.database import Database, Statement

KEPT_RECEIPTS = 100_000
KEPT_REPEATS = 1000
SLACK_S = 0.1  # a repeat takes time to arrive


class Receipts:
    def __init__(self, database: Database) -> None:
        self._database = database
        database.write("CREATE TABLE IF NOT EXISTS receipts (key TEXT, job TEXT, at REAL)")
        self._repeats: dict[str, object] = {}  # who asked last, by key

    def find(self, key: str, first_sent_s: float, asker: object) -> str:
        """The job's id. If there is none, only this asker may make it from now on."""
        read = self._database.read
        for (job,) in read("SELECT job FROM receipts WHERE key = ? LIMIT 1", key):
            return str(job)
        known_s = self._database.era_age_s
        for row, at in read("SELECT rowid, at FROM receipts ORDER BY rowid LIMIT 1"):
            known_s = known_s if row == 1 else min(known_s, time.time() - at)
        if self._database.is_copy or first_sent_s + SLACK_S > known_s:
            raise OSError(
                errno.EHOSTDOWN,
                "the server went away during the submission, and may have lost its record of it;"
                " look with `uem ps` whether the job exists before you submit it again",
            )
        self._repeats[key] = asker
        if len(self._repeats) > KEPT_REPEATS:
            del self._repeats[next(iter(self._repeats))]
        return ""

    def void(self, job: str) -> None:
        """For one that will never start, so that a repeat makes another."""
        newest = "SELECT rowid FROM receipts WHERE job = ? ORDER BY rowid DESC LIMIT 1"
        self._database.write(f"UPDATE receipts SET key = NULL WHERE rowid = ({newest})", job)

    def adding(self, key: str, job: str, asker: object) -> list[Statement]:
        """To be written before the job can start."""
        if self._repeats.get(key, asker) is not asker:
            raise OSError(errno.EALREADY, "this submission has been repeated meanwhile")
        return [
            ("INSERT INTO receipts VALUES (?, ?, ?)", (key, job, time.time())),
            ("DELETE FROM receipts WHERE rowid = last_insert_rowid() - ?", (KEPT_RECEIPTS,)),
        ]

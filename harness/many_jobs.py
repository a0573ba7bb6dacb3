"""Filling a daemon's store with jobs."""

import sqlite3
from contextlib import closing

from msgspec.structs import replace

from harness.cluster import Cluster
from uemfs.model.events import Event
from uemfs.store.database import pack, unpack


def restart_with_copies(site: Cluster, name: str, count: int, kinds: int) -> None:
    """Make that many of its last job in the store, which is far quicker than submitting."""
    site.kill(name)
    (path,) = site.directory.log(name).parent.glob("**/state.db")
    with closing(sqlite3.connect(path)) as store, store:
        first, *summary = store.execute("SELECT * FROM jobs ORDER BY 1 DESC").fetchone()
        sql = "SELECT seq, at, event FROM events WHERE number = ? ORDER BY seq"
        (_, at, stored), *others = store.execute(sql, (first,))
        submission = unpack(stored, Event, "the job to copy")
        for copy in range(1, count):
            terms = *submission.terms[:-1], f"time={60 + copy % kinds}s"
            events = (0, at + copy / count, pack(replace(submission, terms=terms))), *others
            rows = [(first + copy, *event) for event in events]
            store.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", rows)
            store.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?)", (first + copy, *summary))
    site.restart(name, patience_s=600)

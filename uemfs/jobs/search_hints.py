"""What a home tells the registries about its jobs, so that a search can skip it while it is down.

To be safe, a new job is announced at once, and its end only a moment later.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress

from uemfs.jobs.storage.store import JobStore
from uemfs.peer.own_record import OwnRecord

DELAY_S = 0.25  # so that a run of short jobs costs no message for each
MOST_USERS = 32


class SearchHints:
    def __init__(
        self, own_record: OwnRecord, store: JobStore, is_busy: Callable[[], object]
    ) -> None:
        """`is_busy` says whether any job has yet to end."""
        self._own_record, self._store, self._is_busy = own_record, store, is_busy
        self._users = store.users()  # who have had jobs since the store was last empty
        self._show(bool(self._users), math.inf if self._users else 0)
        self._timer: asyncio.TimerHandle | None = None

    def add(self, user: str) -> None:
        if user not in self._users or self._own_record.record.facts.last_end < math.inf:
            self._users.add(user)
            self._show(True, math.inf)

    def update_soon(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(DELAY_S, self.update)

    def update(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        with suppress(OSError):  # what was said last errs on the safe side
            if self._is_busy():
                self._show(True, math.inf)
            elif self._store.is_empty():
                self._users.clear()
                self._show(False, 0)
            else:
                self._show(True, self._store.last_end())

    def _show(self, has_jobs: bool, last_end: float) -> None:
        users = tuple(sorted(self._users)) if len(self._users) <= MOST_USERS else None
        self._own_record.show_jobs(has_jobs, last_end, users)

"""Giving each job a number that no earlier job of this home's name has had.

They are counted. A home whose state is new or a copy cannot trust its count until another server
has said how far it had come, and takes numbers from the clock meanwhile.
"""

import contextlib
import logging
import time

from uemfs.model.names import MAX_COUNTED
from uemfs.store.database import Database

BLOCK = 1000  # numbers reserved with one fsync, so that a power cut never reuses an id
MAX_LAG = 100_000  # others may be this far behind the count
ROUND = 1_000_000  # after a loss, the count goes on from a multiple of this

log = logging.getLogger(__name__)


class Numbers:
    def __init__(self, database: Database, highest: int) -> None:
        """`highest` is that of the newest job that is stored or has been released."""
        self._database = database
        stored = database.setting("next_job", int, 0)
        self.is_sure = stored > 0 and not database.is_copy
        self._first = self._reserved = self._next = max(stored, highest + 1)
        self._known = max(highest, database.setting("skipped_jobs", int, 0))
        self._last_from_clock = MAX_COUNTED
        self.has_skipped = False

    @property
    def last(self) -> int:
        return self._next - 1

    async def reserve(self) -> None:
        """Spare `take` its sync, which would hold the event loop."""
        if self.is_sure and self._next >= self._reserved:
            first, stop = self._first, self._next + BLOCK
            with contextlib.suppress(OSError):
                self._database.save("next_job", stop)
                await self._database.flush()
                if first == self._first:  # none were skipped meanwhile
                    self._reserved = max(self._reserved, stop)

    def take(self) -> int:
        if not self.is_sure:
            self._last_from_clock = max(self._last_from_clock + 1, int(time.time() * 1000))
            return self._last_from_clock
        if self._next >= self._reserved:
            self._database.save("next_job", self._next + BLOCK, durably=True)
            self._reserved = self._next + BLOCK
        self._next += 1
        return self._next - 1

    def is_unheard_of(self, number: int) -> bool:
        """Whether only a later state of this very home can have given it out."""
        is_from_this_daemon = self._first <= number < self._next
        return self._known < number <= MAX_COUNTED // 2 and not is_from_this_daemon

    def skip_past(self, number: int) -> None:
        """That one has been used, and so may any of the next few have been."""
        last = ((number + MAX_LAG) // ROUND + 1) * ROUND
        if self.last < last and number <= MAX_COUNTED // 2:
            self._database.save("skipped_jobs", last)
            self._database.save("next_job", last + 1, durably=True)
            self._first = self._reserved = self._next = last + 1
            self._known, self.has_skipped = last, True
            log.warning("so that no id is used again, job numbers go on from %d", self._next)

    def trust(self) -> None:
        if not self.is_sure and self._database.is_copy and not self.has_skipped:
            self.skip_past(self.last)
        self.is_sure = True

    def close(self) -> None:
        """Give back the unused numbers."""
        if self._reserved > self._next:
            with contextlib.suppress(OSError):
                self._database.save("next_job", self._next)
                self._reserved = self._next

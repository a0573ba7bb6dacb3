"""The `wait` and `events` of a query directory, which cover all its jobs."""

import asyncio
import errno
from functools import partial

from uemfs.model.query import Terms
from uemfs.ninep.files import Access, File, Handle
from uemfs.tree.base import Files
from uemfs.tree.live_set import LiveSet
from uemfs.tree.user_session import UserSession

SET_FILES = frozenset({"wait", "events"})  # unlisted, so that no walker of the tree waits for them


def set_files(session: UserSession, terms: Terms) -> Files:
    return {name: partial(_SetFile, session, terms, name == "events") for name in SET_FILES}


class _SetFile(File):
    waits_for = "its jobs"

    def __init__(self, session: UserSession, terms: Terms, is_events: bool) -> None:
        self._session, self._terms, self._is_events = session, terms, is_events

    async def measure(self) -> int | None:
        return None

    async def open(self, access: Access) -> Handle:
        jobs = LiveSet(self._session, self._terms, keeps_events=self._is_events)
        return _SetEventsReader(jobs) if self._is_events else _SetWaitReader(jobs)


class _SetReader(Handle):
    """It follows the jobs in a task of its own, so that a cancelled read loses nothing."""

    def __init__(self, jobs: LiveSet) -> None:
        self._jobs = jobs
        self._following = asyncio.create_task(jobs.follow())
        self._following.add_done_callback(lambda _: jobs.changes.notify())

    async def close(self, orderly: bool) -> None:
        self._following.cancel()
        await asyncio.gather(self._following, return_exceptions=True)

    def _status(self) -> int:
        if self._following.cancelled():
            raise OSError(errno.EBADF, "the file has been closed")
        return self._following.result()


class _SetWaitReader(_SetReader):
    async def read(self, offset: int, count: int) -> bytes:
        await self._jobs.changes.until(self._following.done)
        return (b"%d\n" % self._status())[offset : offset + count]


class _SetEventsReader(_SetReader):
    """Like a pipe, it has no offsets. It gives whole lines where they fit."""

    async def read(self, offset: int, count: int) -> bytes:
        unread = self._jobs.unread
        await self._jobs.changes.until(lambda: unread or self._following.done())
        if not unread:
            self._status()
        data = bytes(unread[: unread.rfind(b"\n", 0, count) + 1 or count])
        del unread[: len(data)]
        self._jobs.changes.notify()
        return data

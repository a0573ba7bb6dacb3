"""The root's files for monitoring: `events`, `blocked`, `history` and `trace`."""

import errno

from uemfs.model.tags import escape
from uemfs.ninep.files import Access, Handle
from uemfs.peer import link
from uemfs.peer.messages.registry import Cursor, GetClusterEvents, ReadHistory
from uemfs.peer.messages.server import HistorySize, ReadTrace, TraceExtent
from uemfs.tree.base import Reader
from uemfs.tree.user_session import UserFile, UserSession


class EventsFile(UserFile):
    waits_for = "the next event"

    async def measure(self) -> int | None:
        return None

    async def open(self, access: Access) -> Handle:
        batch = await self._session.ask_top(GetClusterEvents())
        return _EventsReader(self._session, batch.cursor)


class _EventsReader(Handle):
    """Like a pipe, it has no offsets."""

    def __init__(self, session: UserSession, cursor: Cursor) -> None:
        self._session, self._cursor = session, cursor
        self._unread = bytearray()

    async def read(self, offset: int, count: int) -> bytes:
        while not self._unread:
            asked = self._cursor
            batch = await self._session.ask_top(GetClusterEvents(asked))
            if self._cursor is asked:
                self._cursor = batch.cursor
                self._unread += b"".join(batch.lines)
        data = bytes(self._unread[:count])
        del self._unread[:count]
        return data


async def blocked(session: UserSession) -> str:
    """An admin sees everyone's requests, and others their own."""
    caller = session.caller
    return "".join(
        escape(f"{it.age_s:.1f} {it.user} {it.action} /{it.path} waits for {it.waits_for}") + "\n"
        for it in session.host.blocked()
        if it.path != link.PATH and (caller.admin or it.user == caller.user)
    )


class HistoryFile(UserFile):
    async def measure(self) -> int | None:
        try:
            return await self._session.ask_top(HistorySize())
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return None  # the top has not been upgraded yet

    async def open(self, access: Access) -> Handle:
        return Reader(lambda offset, count: self._session.ask_top(ReadHistory(offset, count)))


class TraceFile(UserFile):
    async def measure(self) -> int | None:
        start, end = await self._session.ask_top(TraceExtent())
        return end - start

    async def open(self, access: Access) -> Handle:
        return _TraceReader(self._session, *await self._session.ask_top(TraceExtent()))


class _TraceReader(Handle):
    """It begins at the oldest line that was kept at the open, and ends where the trace did when
    it was last measured. So `cat` ends however fast lines come, and `tail -f` follows."""

    def __init__(self, session: UserSession, start: int, end: int) -> None:
        self._session, self._start, self._end = session, start, end

    async def own_size(self) -> int:
        _, end = await self._session.ask_top(TraceExtent())
        self._end = max(self._end, end)
        return self._end - self._start

    async def read(self, offset: int, count: int) -> bytes:
        offset += self._start
        count = min(count, self._end - offset)
        return await self._session.ask_top(ReadTrace(offset, count)) if count > 0 else b""

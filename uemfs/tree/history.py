"""The root's `history` and `trace` files."""

import errno

from uemfs.ninep.files import Access, File, Handle
from uemfs.peer.messages.registry import ReadHistory
from uemfs.peer.messages.server import HistorySize, ReadTrace, TraceExtent
from uemfs.tree.base import Reader
from uemfs.tree.user_session import UserSession


class HistoryFile(File):
    def __init__(self, session: UserSession) -> None:
        self._session = session

    async def measure(self) -> int | None:
        try:
            return await self._session.ask_top(HistorySize())
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            return None  # the top has not been upgraded yet

    async def open(self, access: Access) -> Handle:
        return Reader(lambda offset, count: self._session.ask_top(ReadHistory(offset, count)))


class TraceFile(File):
    def __init__(self, session: UserSession) -> None:
        self._session = session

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

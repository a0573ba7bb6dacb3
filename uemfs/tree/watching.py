"""The root's files for monitoring: `events` and `blocked`."""

from uemfs.model.tags import escape
from uemfs.ninep.files import Access, File, Handle
from uemfs.peer import link
from uemfs.peer.messages.registry import Cursor, GetClusterEvents
from uemfs.tree.user_session import UserSession


class EventsFile(File):
    waits_for = "the next event"

    def __init__(self, session: UserSession) -> None:
        self._session = session

    async def measure(self) -> int | None:
        return None

    async def open(self, access: Access) -> Handle:
        return _EventsReader(
            self._session, (await self._session.ask_top(GetClusterEvents())).cursor
        )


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

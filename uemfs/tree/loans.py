"""`loans/`, through which a caller's files reach its job. Clients use it, not people."""

import errno
import re

from uemfs.ninep.files import READ_WRITE, Access, File, Handle
from uemfs.peer.messages.loans import AskLender
from uemfs.peer.renewal import call_despite_expiry
from uemfs.tree.kinds import Directory
from uemfs.tree.user_session import UserSession

_NAME = re.compile("([0-9a-f]{32})(?:@(.+))?")


class Loans(Directory):
    """`TOKEN` is the lender's end, and `TOKEN@SERVER`, on any server, a borrower's."""

    def __init__(self, session: UserSession) -> None:
        self._session = session

    async def find(self, name: str) -> File:
        match = _NAME.fullmatch(name)
        return _Loan(self._session, match[1], match[2]) if match else await super().find(name)


class _Loan(File):
    mode = READ_WRITE

    def __init__(self, session: UserSession, token: str, server: str | None) -> None:
        self._session, self._token, self._server = session, token, server
        self.waits_for = "the caller's files" if server else "a job to use the files"

    async def open(self, access: Access) -> Handle:
        self._session.caller.require_user()
        if not (access.read and access.write):
            raise OSError(errno.EINVAL, "a loan is opened for reading and writing")
        if self._server:
            return _Borrowing(self._session, self._token, self._server)
        return _Lending(self._session, self._token)


class _Lending(Handle):
    def __init__(self, session: UserSession, token: str) -> None:
        self._desk, self._key = session.host.home.desk, (session.caller.user, token)
        self._lender = self._desk.arrive(*self._key)

    async def read(self, offset: int, count: int) -> bytes:
        return await self._lender.read(count)

    async def write(self, data: bytes) -> None:
        self._lender.write(data)

    async def close(self, orderly: bool) -> None:
        self._desk.leave(*self._key, self._lender)


class _Borrowing(Handle):
    """A write is a question, and the next read waits for its answer."""

    def __init__(self, session: UserSession, token: str, server: str) -> None:
        self._session, self._token, self._server = session, token, server
        self._question = b""

    async def write(self, data: bytes) -> None:
        self._question = data

    async def read(self, offset: int, count: int) -> bytes:
        question, self._question = self._question, b""
        if not question:
            return b""
        session, request = self._session, AskLender(self._token, question)
        answer = await call_despite_expiry(session.host.mesh, self._server, request, session.caller)
        if len(answer) > count:
            raise OSError(errno.EINVAL, "an answer must be read whole; ask for 1 MiB")
        return answer

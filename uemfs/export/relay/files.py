"""`loans/`, through which a caller's files reach its job. Clients use it, not people."""

import errno
import re

from uemfs.export.messages import AskExportServer
from uemfs.export.relay.service import ExportRelay
from uemfs.ninep.files import READ_WRITE, Access, File, Handle
from uemfs.peer.renewal import call_despite_expiry
from uemfs.tree.base import Directory
from uemfs.tree.user_session import UserSession

_NAME = re.compile("([0-9a-f]{32})(?:@(.+))?")


class LoansDirectory(Directory):
    """An export server opens `TOKEN`, and an export mount `TOKEN@SERVER`, on any daemon."""

    def __init__(self, relay: ExportRelay, session: UserSession) -> None:
        self._relay, self._session = relay, session

    async def find(self, name: str) -> File:
        if match := _NAME.fullmatch(name):
            return _ExportFile(self._relay, self._session, match[1], match[2] or "")
        return await super().find(name)


class _ExportFile(File):
    mode = READ_WRITE

    def __init__(self, relay: ExportRelay, session: UserSession, token: str, server: str) -> None:
        self._relay, self._session, self._token, self._server = relay, session, token, server
        self.waits_for = "the caller's files" if server else "a job to use the files"

    async def open(self, access: Access) -> Handle:
        self._session.caller.require_user()
        if not (access.read and access.write):
            raise OSError(errno.EINVAL, "an export is opened for reading and writing")
        if self._server:
            return _MountEnd(self._session, self._token, self._server)
        return self._relay.attach(self._session.caller.user, self._token)


class _MountEnd(Handle):
    """A write is a request, and the next read waits for its reply."""

    def __init__(self, session: UserSession, token: str, server: str) -> None:
        self._session, self._token, self._server = session, token, server
        self._request = b""

    async def write(self, data: bytes) -> None:
        self._request = data

    async def read(self, offset: int, count: int) -> bytes:
        body, self._request = self._request, b""
        if not body:
            return b""
        session, request = self._session, AskExportServer(self._token, body)
        answer = await call_despite_expiry(session.host.mesh, self._server, request, session.caller)
        if len(answer) > count:
            raise OSError(errno.EINVAL, "a reply must be read whole; ask for 1 MiB")
        return answer

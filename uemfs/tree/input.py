"""`stdin`."""

import contextlib

from uemfs.model.commands import Command
from uemfs.ninep.files import WRITABLE, Access, File, Handle
from uemfs.peer.messages.home import CommandJob, InputSize, WriteInput
from uemfs.tree.job_ref import JobRef


class StdinFile(File):
    mode = WRITABLE
    waits_for = "the job to read"

    def __init__(self, subject: JobRef) -> None:
        self._subject = subject

    async def size(self) -> int:
        subject = self._subject
        return await subject.session.ask(subject.home, InputSize(subject.part))

    async def open(self, access: Access) -> Handle:
        subject = self._subject
        await subject.session.ask(subject.home, WriteInput(subject.part, b""))
        return _StdinWriter(subject, ends_at_close=not access.append)


class _StdinWriter(Handle):
    def __init__(self, subject: JobRef, ends_at_close: bool) -> None:
        self._subject, self._session, self._ends_at_close = subject, subject.session, ends_at_close

    async def write(self, data: bytes) -> None:
        request = WriteInput(self._subject.part, bytes(data))
        await self._session.host.mesh.call_directly(
            self._subject.home, request, self._session.caller
        )

    async def close(self, orderly: bool) -> None:
        """A client that vanished may have had more to say, and may come back to say it."""
        if orderly and self._ends_at_close:
            end = CommandJob(self._subject.part, Command("eof"))
            with contextlib.suppress(FileNotFoundError):
                await self._session.ask(self._subject.home, end)

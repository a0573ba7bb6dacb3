"""`stdin`."""

import contextlib

from uemfs.model.commands import Command
from uemfs.ninep.files import WRITABLE, Access, File, Handle
from uemfs.peer.messages.home import CommandJob, InputSize, WriteInput
from uemfs.tree.subject import Subject


class Input(File):
    mode = WRITABLE
    waits_for = "the job to read"

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    async def size(self) -> int:
        subject = self._subject
        return await subject.visit.ask(subject.home, InputSize(subject.part))

    async def open(self, access: Access) -> Handle:
        subject = self._subject
        await subject.visit.ask(subject.home, WriteInput(subject.part, b""))
        return _Writer(subject, ends_at_close=not access.append)


class _Writer(Handle):
    def __init__(self, subject: Subject, ends_at_close: bool) -> None:
        self._subject, self._visit, self._ends_at_close = subject, subject.visit, ends_at_close

    async def write(self, data: bytes) -> None:
        request = WriteInput(self._subject.part, bytes(data))
        await self._visit.host.mesh.call_directly(self._subject.home, request, self._visit.caller)

    async def close(self, orderly: bool) -> None:
        """A client that vanished may have had more to say, and may come back to say it."""
        if orderly and self._ends_at_close:
            end = CommandJob(self._subject.part, Command("eof"))
            with contextlib.suppress(FileNotFoundError):
                await self._visit.ask(self._subject.home, end)

"""A job's `stdin` file."""

import contextlib

from uemfs.model.commands import Command
from uemfs.ninep.files import WRITABLE, Access, Handle
from uemfs.peer.messages.home import CommandJob, InputSize, WriteInput
from uemfs.tree.job_ref import JobFile, JobRef


class StdinFile(JobFile):
    mode = WRITABLE
    waits_for = "the job to read"

    async def size(self) -> int:
        return await self._ref.ask_home(InputSize(self._ref.part))

    async def open(self, access: Access) -> Handle:
        await self._ref.ask_home(WriteInput(self._ref.part, b""))
        return _StdinWriter(self._ref, ends_at_close=not access.append)


class _StdinWriter(Handle):
    def __init__(self, ref: JobRef, ends_at_close: bool) -> None:
        self._ref, self._ends_at_close = ref, ends_at_close

    async def write(self, data: bytes) -> None:
        request = WriteInput(self._ref.part, bytes(data))
        await self._ref.session.tell_directly(self._ref.home, request)

    async def close(self, orderly: bool) -> None:
        """A client that was disconnected may return to write more, so the input stays open."""
        if orderly and self._ends_at_close:
            end = CommandJob(self._ref.part, Command("eof"))
            with contextlib.suppress(FileNotFoundError):
                await self._ref.ask_home(end)

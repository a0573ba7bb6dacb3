"""A job's `script` file."""

from uemfs.batch.messages import ReadScript, WriteScript
from uemfs.ninep.files import READ_WRITE, Access, Handle
from uemfs.tree.base import Snapshot
from uemfs.tree.job_ref import JobFile, JobRef


class ScriptFile(JobFile):
    mode = READ_WRITE

    async def measure(self) -> int | None:
        async def size() -> int:
            return len(await self._text())

        return await self._ref.measure(False, size)

    async def open(self, access: Access) -> Handle:
        text = await self._text() if access.read or access.append else b""
        if not access.write:
            return Snapshot(text)
        writer = _ScriptWriter(self._ref, text)
        await writer.write(b"")  # which empties it, or says why it cannot be written
        return writer

    async def _text(self) -> bytes:
        return await self._ref.ask_home(ReadScript(self._ref.part.job))


class _ScriptWriter(Snapshot):
    """Each write is stored at once, since through a mount the close may come after `batch`."""

    def __init__(self, ref: JobRef, text: bytes) -> None:
        super().__init__(text)
        self._ref, self._size = ref, len(text)

    async def write(self, data: bytes) -> None:
        await self._ref.ask_home(WriteScript(self._ref.part.job, self._size, bytes(data)))
        self._size += len(data)

"""The files of a task list: `tasks`, `results`, `details`, `failed` and `task/`."""

import contextlib
import errno
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from uemfs.model import tags
from uemfs.model.tasklist import MAX_COMMAND_BYTES, whole_size
from uemfs.ninep.files import READ_WRITE, Access, Entry, File, Handle
from uemfs.peer.messages.home import JobPart
from uemfs.peer.messages.node import Chunk
from uemfs.peer.messages.tasks import EndTasks, ReadTasks, TaskText, WriteTasks
from uemfs.peer.pacing import in_slices
from uemfs.tree.job_ref import JobRef
from uemfs.tree.kinds import Directory, Folder, Makers, Reader, Text, directories, is_number
from uemfs.tree.output import OutputFile

MAX_LISTED_TASKS = 1000  # the rest are there too, but would make `find` take hours

_PARSED_AT_ONCE_BYTES = 1 << 17


def task_files(subject: JobRef, owner: str) -> Makers:
    text: Callable[..., File] = partial(_TaskText, subject, owner)
    return {
        "tasks": partial(_TaskListFile, subject, owner, "tasks", follow=False),
        **{name: partial(text, name, follow=True) for name in ("results", "details", "failed")},
        "task": partial(_TasksDirectory, subject, owner),
    }


def task_logs(subject: JobRef, owner: str) -> Makers:
    text: Callable[..., File] = partial(_TaskText, subject, owner)
    return {name: partial(text, name, follow=False) for name in ("results", "details")}


class _TaskText(File):
    waits_for = "tasks to end"

    def __init__(self, subject: JobRef, owner: str, name: TaskText, follow: bool) -> None:
        self._subject, self._owner, self._name, self._follow = subject, owner, name, follow

    async def size(self) -> int:
        if not self._subject.shows_size(self._owner, self._follow):
            return 0
        return (await self._fetch(0, 0)).size

    async def measure(self) -> int | None:
        so_far = _TaskText(self._subject, self._owner, self._name, follow=False)
        return await self._subject.measure(self._owner, self._follow, so_far.size)

    async def open(self, access: Access) -> Handle:
        self._subject.session.caller.require_owner(self._subject.part.job, self._owner)
        return Reader(self.read)

    async def read(self, offset: int, count: int) -> bytes:
        return (await self._fetch(offset, count)).data

    async def _fetch(self, offset: int, count: int) -> Chunk:
        subject = self._subject
        request = ReadTasks(subject.part.job, self._name, offset, count, self._follow)
        return await subject.session.ask_directly(subject.home, request)


class _TaskListFile(_TaskText):
    mode = READ_WRITE

    async def open(self, access: Access) -> Handle:
        subject = self._subject
        if not access.write:
            return await super().open(access)
        size = await subject.session.ask(subject.home, WriteTasks(subject.part.job, b""))
        return _TaskWriter(self, subject, access.append, size)


class _TaskWriter(Reader):
    """One that appends passes on only whole commands, since others may be appending too."""

    def __init__(self, file: _TaskListFile, subject: JobRef, appends: bool, size: int) -> None:
        super().__init__(file.read)
        self._subject, self._appends = subject, appends
        self._unfinished = b""
        self._size = self._meant = size  # of the list: as last heard, and if no write has failed
        self._refusal: OSError | None = None

    async def write(self, data: bytes) -> None:
        async for start in in_slices(range(0, len(data), _PARSED_AT_ONCE_BYTES)):
            await self._write(data[start : start + _PARSED_AT_ONCE_BYTES])

    async def _write(self, data: bytes) -> None:
        if self._refusal:  # what follows might be the rest of a line
            raise OSError(self._refusal.errno, self._refusal.strerror)
        text = self._unfinished + data
        end = whole_size(text) if self._appends else len(text)
        if len(text) - end > MAX_COMMAND_BYTES:
            end = len(text)
        self._unfinished = b""
        try:
            await self._send(text[:end])
        except OSError as error:
            # A lone writer can learn from the file's size where to go on.
            if self._appends or error.errno != errno.EHOSTDOWN:
                self._refusal = error
            raise
        self._unfinished = text[end:]

    async def close(self, orderly: bool) -> None:
        """A client that vanished may have had more to say, and may come back to say it."""
        subject = self._subject
        with contextlib.suppress(FileNotFoundError):
            await self._send(self._unfinished)
            if orderly and not self._appends:
                await subject.session.ask(subject.home, EndTasks(subject.part.job, self._meant))

    async def _send(self, data: bytes) -> None:
        subject, session = self._subject, self._subject.session
        if data:
            request = WriteTasks(subject.part.job, data, apart=self._appends)
            self._meant = max(self._meant, self._size + len(data))
            self._size = await session.host.mesh.call_directly(
                subject.home, request, session.caller
            )


class _TasksDirectory(Directory):
    def __init__(self, subject: JobRef, owner: str) -> None:
        self._subject, self._owner = subject, owner

    async def find(self, name: str) -> File:
        if not is_number(name):
            return await super().find(name)
        task = replace(self._subject, part=JobPart(self._subject.part.job, task=int(name)))
        await task.describe()

        async def info() -> str:
            return tags.render(await task.info())

        output = partial(OutputFile, task, self._owner, follow=True)
        streams: Makers = {"stdout": partial(output, "stdout"), "stderr": partial(output, "stderr")}
        return Folder({"info": partial(Text, info), **streams})

    async def others(self) -> Iterable[Entry]:
        count = int((await self._subject.info()).get("tasks", 0))
        return directories(map(str, range(min(count, MAX_LISTED_TASKS))))

"""The files of a task list: `tasks`, `results`, `details`, `failed` and `task/`."""

import contextlib
import errno
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import chain, islice

from uemfs.model.indexes import parse_indexes
from uemfs.model.tasklist import MAX_COMMAND_BYTES, whole_size
from uemfs.ninep.files import READ_WRITE, Access, Entry, File, Handle
from uemfs.peer.messages.node import Chunk
from uemfs.peer.messages.tasks import EndTasks, ReadTasks, TaskText, WriteTasks
from uemfs.peer.pacing import in_slices
from uemfs.tree.base import Directory, Files, Reader, directories, is_number
from uemfs.tree.job_ref import JobRef

MAX_LISTED_TASKS = 1000  # the rest are there too, but would make `find` take hours

_PARSED_AT_ONCE_BYTES = 1 << 17
_LOGS: tuple[TaskText, ...] = "results", "details"


FindTask = Callable[[int], Awaitable[File]]


def task_files(ref: JobRef, find_task: FindTask) -> Files:
    return {
        "tasks": partial(_TaskListFile, ref, "tasks", follow=False),
        **{name: partial(_TaskText, ref, name, follow=True) for name in (*_LOGS, "failed")},
        "task": partial(_TasksDirectory, ref, find_task),
    }


def task_logs(ref: JobRef) -> Files:
    return {name: partial(_TaskText, ref, name, follow=False) for name in _LOGS}


class _TaskText(File):
    waits_for = "tasks to end"

    def __init__(self, ref: JobRef, name: TaskText, follow: bool) -> None:
        self._ref, self._name, self._follow = ref, name, follow

    async def size(self) -> int:
        if not self._ref.shows_size(self._follow):
            return 0
        return (await self._fetch(0, 0)).size

    async def measure(self) -> int | None:
        so_far = _TaskText(self._ref, self._name, follow=False)
        return await self._ref.measure(self._follow, so_far.size)

    async def open(self, access: Access) -> Handle:
        self._ref.require_owner()
        return Reader(self.read)

    async def read(self, offset: int, count: int) -> bytes:
        return (await self._fetch(offset, count)).data

    async def _fetch(self, offset: int, count: int) -> Chunk:
        ref = self._ref
        request = ReadTasks(ref.part.job, self._name, offset, count, self._follow)
        return await ref.session.ask_directly(ref.home, request)


class _TaskListFile(_TaskText):
    mode = READ_WRITE

    async def open(self, access: Access) -> Handle:
        ref = self._ref
        if not access.write:
            return await super().open(access)
        size = await ref.ask_home(WriteTasks(ref.part.job, b""))
        return _TaskWriter(self, ref, access.append, size)


class _TaskWriter(Reader):
    """In append mode it sends only whole commands, since others may be appending too."""

    def __init__(self, file: _TaskListFile, ref: JobRef, appends: bool, size: int) -> None:
        super().__init__(file.read)
        self._ref, self._appends = ref, appends
        self._unfinished = b""
        self._size = self._expected = size  # of the list; they differ after a failed write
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
        """A client that was disconnected may return to write more, so the list stays open."""
        ref = self._ref
        with contextlib.suppress(FileNotFoundError):
            await self._send(self._unfinished)
            if orderly and not self._appends:
                await ref.ask_home(EndTasks(ref.part.job, self._expected))

    async def _send(self, data: bytes) -> None:
        ref = self._ref
        if data:
            request = WriteTasks(ref.part.job, data, apart=self._appends)
            self._expected = max(self._expected, self._size + len(data))
            self._size = await ref.session.tell_directly(ref.home, request)


class _TasksDirectory(Directory):
    def __init__(self, ref: JobRef, find_task: FindTask) -> None:
        self._ref, self._find_task = ref, find_task

    async def find(self, name: str) -> File:
        return await (self._find_task(int(name)) if is_number(name) else super().find(name))

    async def others(self) -> Iterable[Entry]:
        info = await self._ref.info()
        indexes: Iterable[int] = range(int(info.get("tasks", 0)))
        if "throttle" in info and "indexes" in info:
            indexes = chain(*parse_indexes(info["indexes"].removesuffix(",...")).runs)
        return directories(map(str, islice(indexes, MAX_LISTED_TASKS)))

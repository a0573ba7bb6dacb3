"""Serving members' standard streams to other servers.

Output is written by the shepherd (`shepherd/streams.py`), to the spools that `files.py` names.
"""

import errno
import os
import stat
import time
from contextlib import suppress
from typing import BinaryIO, Protocol

from uemfs.node.running.files import MemberFiles
from uemfs.node.running.process import Process, Spool
from uemfs.node.shepherd.share import task_file
from uemfs.node.shepherd.wire import REPORTS, STREAMS
from uemfs.peer.mesh import Handlers, Origin
from uemfs.peer.messages.node import (
    PIECE_BYTES,
    Chunk,
    CutOutput,
    DropOutput,
    FeedInput,
    Member,
    OutputSpan,
    ReadOutput,
    ReadTaskOutput,
)
from uemfs.peer.requests import Caller

MAX_READ_BYTES = 1 << 20
MAX_LINE_BYTES = 16 << 20  # a longer line of a group's output is broken
READER_PAUSE_S = 30.0  # one that stops short of the end for longer has gone


class MemberLookup(Protocol):
    async def process(
        self, member: Member, caller: Caller, or_admin: bool = True
    ) -> Process | None: ...


class OutputService:
    def __init__(self, grants: MemberLookup, quota: int) -> None:
        self._grants = grants
        # Past a quota, its end could never come.
        self._longest_line = min(MAX_LINE_BYTES, quota or MAX_LINE_BYTES)
        self._readers: dict[tuple[Member, str], float] = {}  # when each last read, oldest first

    def handlers(self) -> Handlers:
        return {
            ReadOutput: self._read,
            ReadTaskOutput: self._read_task,
            CutOutput: self._cut,
            DropOutput: self._drop,
            FeedInput: self._feed,
        }

    def jobs_being_read(self) -> set[str]:
        since = time.monotonic() - READER_PAUSE_S
        return {member.ticket.job for (member, _), at in self._readers.items() if at > since}

    def _note_reader(self, request: ReadOutput, has_more: bool) -> None:
        key, now, readers = (request.member, request.stream), time.monotonic(), self._readers
        readers.pop(key, None)
        while readers and readers[oldest := next(iter(readers))] < now - READER_PAUSE_S:
            del readers[oldest]
        if has_more:
            readers[key] = now

    async def _read(self, request: ReadOutput, origin: Origin) -> Chunk:
        spool = await self._spool(request, origin)
        waits = request.follow or request.is_due
        while waits and spool.size <= request.offset and not spool.ended:
            await spool.wait(request.offset)
        data = spool.read(request.offset, min(request.count, MAX_READ_BYTES))
        if data:
            self._note_reader(request, request.offset + len(data) < spool.size)
        return Chunk(data, spool.size)

    async def _read_task(self, request: ReadTaskOutput, origin: Origin) -> Chunk:
        process = await self._grants.process(request.member, origin.caller)
        file = process and _open_task_output(process.files, request.task, request.stream)
        if not file:
            return Chunk(b"", 0)
        with file:
            data = os.pread(file.fileno(), min(request.count, MAX_READ_BYTES), request.offset)
            return Chunk(data, os.fstat(file.fileno()).st_size)

    async def _cut(self, request: CutOutput, origin: Origin) -> OutputSpan:
        spool, start = await self._spool(request, origin), request.offset
        searched = start  # there is no newline from `start` to here
        while True:
            ended, size = spool.ended, spool.size
            data = spool.read(searched, min(PIECE_BYTES, size - searched))
            end = searched + len(data)
            if ended and end >= size:
                unterminated = end > start and not data.endswith(b"\n")
                return OutputSpan(end, data.count(b"\n") + unterminated, unterminated, True, size)
            if not request.whole_lines and data:
                return OutputSpan(end, 0, False, False, size)
            if (newline := data.rfind(b"\n")) >= 0:
                return OutputSpan(searched + newline + 1, data.count(b"\n"), False, False, size)
            searched = end
            if end - start >= self._longest_line:
                return OutputSpan(end, 1, True, False, size)
            if end >= size and not request.follow:
                return OutputSpan(start, 0, False, False, size)
            if end >= size:
                await spool.wait(end)

    async def _drop(self, request: DropOutput, origin: Origin) -> None:
        if process := await self._grants.process(request.member, origin.caller):
            process.spool(request.stream).drop(request.offset)

    async def _feed(self, request: FeedInput, origin: Origin) -> int:
        process = await self._grants.process(request.member, origin.caller, or_admin=False)
        if process is None:
            raise OSError(errno.EPIPE, "the program never started")
        return await process.feed(request.offset, request.data, request.end)

    async def _spool(self, request: ReadOutput | CutOutput, origin: Origin) -> Spool:
        """One who follows it needs nothing before the offset any more."""
        member = request.member
        process = await self._grants.process(member, origin.caller)
        if process is None:
            raise OSError(errno.ENOENT, f"{member.node} holds no output of {member.ticket.job}")
        spool = process.spool(request.stream)
        if request.follow:
            spool.drop(request.offset)
        return spool


def _open_task_output(files: MemberFiles, task: int, stream: str) -> BinaryIO | None:
    """It lies in a directory that the user can change, so only a file of theirs is taken."""
    with suppress(OSError):
        uid = os.stat(files.spool(REPORTS)).st_uid
        name = task_file(files.socket_name, task, STREAMS.index(stream))
        path = f"{os.path.dirname(files.record)}/shares/{uid}/{name}"
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_uid == uid:
            return open(descriptor, "rb", buffering=0)
        os.close(descriptor)
    return None

"""Output outlives a provided node: it sends its members' files to its registry, which serves them.

They are kept in the registry's `estate/USER/NODE/`, in the node's own format, until their jobs go.
"""

import asyncio
import errno
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from uemfs.model.names import home_of
from uemfs.model.resources import Ticket
from uemfs.node.grants.reports import send_report
from uemfs.node.running.files import MemberFiles, keys_in
from uemfs.node.running.output import OutputService
from uemfs.node.running.process import Process
from uemfs.node.service import NodeService
from uemfs.node.shepherd.system import SEEK_DATA
from uemfs.node.shepherd.wire import STREAMS
from uemfs.peer.mesh import Handlers, Mesh, Origin
from uemfs.peer.messages.home import Report
from uemfs.peer.messages.node import Member
from uemfs.peer.messages.provided import FilePart, UploadOutput
from uemfs.peer.requests import Caller

ARCHIVE_DIRECTORY = "estate"  # as release 0.1.0 named it
BATCH_BYTES = 1 << 20
FIRST_SWEEP_S = 0.5
SWEEP_S = 900.0

_RECORD = "member"
_PART_BYTES = 200  # besides its data
_GRANTS_AT_ONCE = 500
_SHARE = 3 / 4  # for one user, of what is free and what their output takes
_BLOCK_BYTES = 512  # the unit of st_blocks

log = logging.getLogger(__name__)


async def upload_output(mesh: Mesh, registry: str, node: NodeService, state: Path) -> None:
    records, after = node.grants.records.unsettled(), ""
    while more := node.grants.records.settled_after(after, _GRANTS_AT_ONCE):
        records, after = records + more, str(more[-1].ticket)
    keys: dict[str, list[str]] = {}
    for record in records:
        keys.setdefault(record.want.user, []).extend(f"{record.ticket}-{it}" for it in record.ranks)
    await send(mesh, registry, str(state / "members"), keys)


async def send(mesh: Mesh, registry: str, directory: str, keys: dict[str, list[str]]) -> None:
    """A user who is past their share there keeps no other user's output from going."""
    refusal = None
    for user in keys:
        parts = _parts(directory, user, keys[user])
        try:
            while batch := await asyncio.to_thread(_batch, parts):
                await mesh.call(registry, UploadOutput(batch))
        except OSError as error:
            if error.errno != errno.EDQUOT:
                raise
            refusal = error
    if refusal:
        raise refusal


def _parts(directory: str, user: str, keys: list[str]) -> Iterator[FilePart]:
    """The smallest members first. Holes, where output was dropped, are passed over."""
    for key in sorted(keys, key=lambda it: _size(_spools(MemberFiles(directory, it)))):
        files = MemberFiles(directory, key)
        for name in (*STREAMS, _RECORD):
            with suppress(FileNotFoundError), open(_path(files, name), "rb", buffering=0) as file:
                while (offset := _next_data(file.fileno(), file.tell())) is not None:
                    yield FilePart(user, key, name, offset, file.read(BATCH_BYTES))


def _size(paths: Iterable[str | Path]) -> int:
    size = 0
    for path in paths:
        with suppress(FileNotFoundError):
            size += os.stat(path).st_blocks * _BLOCK_BYTES
    return size


def _spools(files: MemberFiles) -> Iterator[str]:
    return map(files.spool, range(len(STREAMS)))


def _next_data(descriptor: int, offset: int) -> int | None:
    try:
        return os.lseek(descriptor, offset, SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None


def _batch(parts: Iterator[FilePart]) -> list[FilePart]:
    batch, size = [], 0
    while size < BATCH_BYTES and (part := next(parts, None)):
        batch.append(part)
        size += len(part.data) + _PART_BYTES
    return batch


def _path(files: MemberFiles, name: str) -> str:
    return files.record if name == _RECORD else files.spool(STREAMS.index(name))


class OutputArchive:
    def __init__(
        self, mesh: Mesh, state: Path, quota: int, check: Callable[[str], object] | None
    ) -> None:
        """`check` raises OSError for a node that may leave nothing here; without it, none may."""
        self._mesh, self._directory, self._check = mesh, state / ARCHIVE_DIRECTORY, check
        self._used: dict[str, int] = {}  # by user; releases and repeats make it too high
        self._output = OutputService(self, quota)

    def handlers(self) -> Handlers:
        return {UploadOutput: self._receive, **self._output.handlers()}

    async def process(
        self, member: Member, caller: Caller, or_admin: bool = True
    ) -> Process | None:
        users = [caller.user]
        if or_admin and caller.admin:
            users = [unquote(path.name) for path in self._directory.glob("*")]
        for user in filter(None, users):
            files = MemberFiles(self._place(user, member.node), f"{member.ticket}-{member.rank}")
            with suppress(OSError):
                if (record := files.load()).exit:
                    process = Process(files, record)
                    process.end(record.exit)
                    return process
        return None

    async def sweep_forever(self) -> None:
        """Releases go to the node, which is gone, so the homes are asked now and then."""
        await asyncio.sleep(FIRST_SWEEP_S)
        while True:
            for place in await asyncio.to_thread(list, self._directory.glob("*/*")):
                with suppress(OSError):
                    await self._sweep(unquote(place.parent.name), str(place))
                    if time.time() - place.stat().st_mtime > SWEEP_S:  # else more may be coming
                        place.rmdir()
            await asyncio.sleep(SWEEP_S)

    async def _sweep(self, user: str, place: str) -> None:
        by_home: dict[str, dict[str, Ticket]] = {}
        for key in await asyncio.to_thread(keys_in, place):
            with suppress(ValueError):
                job, incarnation, serial, _ = key.rsplit("-", 3)
                by_home.setdefault(home_of(job), {})[key] = Ticket(job, incarnation, int(serial))
        for home, tickets in by_home.items():
            with suppress(OSError):  # it is away
                report = Report([], list(tickets.values()))
                actions = await send_report(self._mesh, home, user, report)
                for key in (key for key, it in tickets.items() if it in actions.unwanted):
                    await asyncio.to_thread(MemberFiles(place, key).delete)

    async def _receive(self, request: UploadOutput, origin: Origin) -> None:
        if not self._check:
            raise OSError(errno.EPERM, f"{self._mesh.name} has no providers now")
        self._check(origin.server)
        await asyncio.to_thread(self._write, origin.server, request.parts)

    def _write(self, node: str, parts: list[FilePart]) -> None:
        self._directory.mkdir(0o700, exist_ok=True)
        for part in parts:
            if part.file not in (*STREAMS, _RECORD) or not part.user:
                raise OSError(errno.EINVAL, f"a member has no file {part.file!r}")
            os.makedirs(place := self._place(part.user, node), exist_ok=True)
            files = MemberFiles(place, part.key)
            if part.file != _RECORD and not self._take_room(part.user, place, len(part.data)):
                if not os.path.exists(files.record):  # without which no sweep would find them
                    files.delete()
                whose = f"the output of {part.user} has filled their share of the registry's disk"
                raise OSError(errno.EDQUOT, f"{whose}; release ended jobs")
            path = _path(files, part.file)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(part.offset)
                file.write(part.data)

    def _take_room(self, user: str, place: str, size: int) -> bool:
        """A full disk here would stop everybody's jobs."""
        free = shutil.disk_usage(place).free

        def fits() -> bool:
            return self._used[user] + size <= (free + self._used[user]) * _SHARE

        if user not in self._used or not fits():
            self._used[user] = _size(Path(place).parent.glob("*/*"))
        if is_taken := fits():
            self._used[user] += size
        return is_taken

    def _place(self, user: str, node: str) -> str:
        names = (quote(name, safe="").replace(".", "%2E") for name in (user, node))
        return os.path.join(self._directory, *names)

"""`proc/ID/RANK/cwd/`: a member's working directory, which its node reads as the job's owner.

The node keeps nothing between requests, so each names its file from the top. Only regular files
and directories are shown. A symbolic link is neither listed nor followed.
"""

import errno
import os
import secrets
import stat
import time
from collections.abc import Sequence
from typing import NamedTuple

from uemfs.ninep import codec
from uemfs.ninep.codec import Fields, Message
from uemfs.ninep.files import Access, Entry, File, Handle
from uemfs.peer.messages.cwd import ReadCwd
from uemfs.peer.messages.node import Member
from uemfs.tree.base import MAX_OFFSET
from uemfs.tree.job_ref import JobRef

MAX_ENTRIES = 1_000_000
PAGE_BYTES = 256 << 10  # of a listing
FRESH_S = 0.05  # so that a stat need not repeat what its walk has just asked
DIRECTORY_FRESH_S = 1.0  # a mount walks through each directory many times for one file
REMEMBERED_DIRECTORIES = 4096

_FID = 0
_OPEN: Message = codec.TLOPEN, (_FID, codec.READ_ONLY)
_STAT: Message = codec.TGETATTR, (_FID, codec.BASIC_ATTRIBUTES)
_MODES = {stat.S_IFREG >> 12: stat.S_IFREG | 0o644, stat.S_IFDIR >> 12: stat.S_IFDIR | 0o755}


class _CachedLookup(NamedTuple):
    at: float
    mode: int
    size: int
    modified_ns: int


# No content comes from here: the node follows every name anew for each listing, open and read.
_directories: dict[tuple[str, Member, tuple[str, ...]], _CachedLookup] = {}


async def working_directory(ref: JobRef, member: Member | None) -> File:
    """`member` is given if it is known to have started."""
    ref.session.caller.require_owner(ref.part.job, ref.owner, or_admin=False)
    if not (member := member or (await ref.describe()).source):
        raise OSError(errno.ENOENT, f"{ref.part.job} has not started, so it has no cwd yet")
    return await CwdFile(ref, member, ()).looked_at()


class CwdFile(File):
    waits_for = "its node's file system"

    def __init__(self, ref: JobRef, member: Member, names: tuple[str, ...]) -> None:
        self._ref, self._member, self._names = ref, member, names
        self._size, self._fresh_until = 0, 0.0

    async def looked_at(self) -> "CwdFile":
        key = self._ref.session.caller.user, self._member, self._names
        seen = _directories.get(key)
        if not seen or time.monotonic() > seen.at + DIRECTORY_FRESH_S:
            seen = await self._look()
            if stat.S_ISDIR(seen.mode):
                if len(_directories) >= REMEMBERED_DIRECTORIES:
                    _directories.clear()
                _directories[key] = seen
        _, self.mode, self._size, self.modified_ns = seen
        self._fresh_until = time.monotonic() + FRESH_S
        return self

    async def _look(self) -> _CachedLookup:
        _, _, mode, _, _, _, _, size, _, _, *times = await self._ask(_STAT)
        if stat.S_ISLNK(mode):
            raise OSError(errno.ELOOP, "it is a symbolic link, and cwd/ follows none")
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise OSError(errno.EACCES, "cwd/ shows no devices, pipes or sockets")
        # Whether the owner may read it is for the node's kernel to say.
        mode = stat.S_IFMT(mode) | mode & 0o777 | stat.S_IRUSR
        return _CachedLookup(time.monotonic(), mode, size, times[2] * 10**9 + times[3])

    async def walk(self, name: str) -> File:
        return await CwdFile(self._ref, self._member, (*self._names, name)).looked_at()

    async def size(self) -> int:
        if time.monotonic() > self._fresh_until:
            await self.looked_at()
        return self._size

    async def entries(self) -> Sequence[Entry]:
        listing, offset, found = 1 + secrets.randbits(62), 0, list[Entry]()
        batch = [*self._walking(), _OPEN]
        while True:
            batch.append((codec.TREADDIR, (_FID, offset, PAGE_BYTES)))
            (page,) = await self._exchange(batch, listing)
            batch = []
            if not page:
                await self._exchange([(codec.TCLUNK, (_FID,))], listing)
                return found
            at = 0
            while at < len(page):
                (_, offset, kind, name), at = codec.LINUX_ENTRY.unpack(page, at)
                if kind in _MODES:
                    found.append(Entry(name, _MODES[kind]))
            if offset > MAX_ENTRIES:
                raise OSError(errno.E2BIG, f"cwd/ lists directories of {MAX_ENTRIES} files at most")

    async def open(self, access: Access) -> Handle:
        if access.write:
            raise OSError(errno.EROFS, "cwd/ can only be read")
        qid, _ = await self._ask(_OPEN)
        return _CwdReader(self, qid)

    async def read(self, qid: bytes, offset: int, count: int) -> bytes:
        batch = [*self._walking(), _OPEN, (codec.TREAD, (_FID, offset, count))]
        *_, (opened, _), (data,) = await self._replies(batch)
        if opened != qid:
            raise OSError(errno.ESTALE, "another file has taken its name; open it again")
        return bytes(data)

    def _walking(self) -> list[Message]:
        attach = codec.TATTACH, (_FID, codec.NO_FID, "", "", codec.NO_UID)
        return [attach, (codec.TWALK, (_FID, _FID, list(self._names)))]

    async def _ask(self, message: Message) -> Fields:
        return await self._exchange([*self._walking(), message])

    async def _exchange(self, batch: list[Message], listing: int = 0) -> Fields:
        return (await self._replies(batch, listing))[-1]

    async def _replies(self, batch: list[Message], listing: int = 0) -> list[Fields]:
        """Raises the first error."""
        requests = b"".join(codec.LINUX.encode(kind, 0, fields) for kind, fields in batch)
        request = ReadCwd(self._member, requests, listing)
        framer, replies = codec.Framer(codec.MAX_MESSAGE_BYTES), []
        framer.feed(await self._ref.session.ask_directly(self._member.node, request))
        while frame := framer.pop():
            kind, _, fields = codec.LINUX.decode(frame)
            if kind == codec.RLERROR:
                raise OSError(fields[0], f"on {self._member.node}: {os.strerror(fields[0])}")
            replies.append(fields)
        return replies


class _CwdReader(Handle):
    def __init__(self, file: CwdFile, qid: bytes) -> None:
        self._file, self._qid = file, qid

    async def read(self, offset: int, count: int) -> bytes:
        return await self._file.read(self._qid, min(offset, MAX_OFFSET), count)

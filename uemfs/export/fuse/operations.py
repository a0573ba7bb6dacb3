"""What each of the kernel's requests (linux/fuse.h) becomes in 9P.

An operation takes the number of its inode and the request's body, and returns that of the reply.
"""

import errno
import os
import stat
import struct
from collections.abc import Callable
from contextlib import suppress

from uemfs.export.fuse.client import ExportClient, with_fid
from uemfs.export.fuse.inodes import Inodes
from uemfs.export.fuse.write_buffer import WriteBuffer
from uemfs.fuse.kernel import Op
from uemfs.ninep import codec
from uemfs.ninep.codec import Fields, Message

# Nothing else is cached. Whatever is done beneath a directory goes by its name again anyway.
DIRECTORY_NAME_S = 1

_ATTRIBUTES = struct.Struct("=6Q9I4x")
_ENTRY_HEAD, _ATTRIBUTES_HEAD = struct.Struct("=Q8xQ16x"), bytes(16)
_OPENED, _DIRECTORY_ENTRY = struct.Struct("=Q8x"), struct.Struct("=QQII")
_TRANSFER = struct.Struct("=QQI20x")  # handle, offset, size
_CHANGES = struct.Struct("=I4xQQ8xQQ8xII4xI")
_FILE_SYSTEM = struct.Struct("=5Q3I28x")
_U32, _U64, _WRITTEN = struct.Struct("=I"), struct.Struct("=Q"), struct.Struct("=I4x")
_MKDIR, _MKNOD, _CREATE = struct.Struct("=I4x"), struct.Struct("=I12x"), struct.Struct("=II8x")

_HAS_HANDLE, _TIMES_ARE_NOW = 1 << 6, codec.ATIME_GIVEN | codec.MTIME_GIVEN
_SETTABLE = codec.SET_MODE | codec.SET_SIZE | codec.SET_ATIME | codec.SET_MTIME
_FLAGS = {
    os.O_EXCL: codec.LINUX_EXCLUSIVE,
    os.O_TRUNC: codec.LINUX_TRUNCATE,
    os.O_APPEND: codec.LINUX_APPEND,
}
_GETATTR: Message = codec.TGETATTR, (codec.BASIC_ATTRIBUTES,)
_DOTS = ".", ".."
_BLOCK_BYTES = 128 << 10  # programs read and write in pieces of this size


class Operations:
    def __init__(self, client: ExportClient) -> None:
        self.inodes, self.writes, self._client = Inodes(), WriteBuffer(client), client
        self._owner = os.geteuid(), os.getegid()  # the caller's numbers mean nothing here

    def lookup(self, number: int, body: bytes) -> bytes:
        return self._entry(number, _names(body)[0])

    def getattr(self, number: int, body: bytes) -> bytes:
        inode = self.inodes[number]
        for fid in inode.fids[-1:]:
            with suppress(OSError):  # it may have just been closed
                return self._described(number, self._call(fid, _GETATTR)[0])
        return self._described(number, self._on(number, _GETATTR)[0])

    def setattr(self, number: int, body: bytes) -> bytes:
        valid, fid, size, atime, mtime, atime_ns, mtime_ns, mode = _CHANGES.unpack_from(body)
        given = ~valid & _TIMES_ARE_NOW  # the same two bits, with the opposite sense
        times = atime, atime_ns, mtime, mtime_ns
        change = codec.TSETATTR, (valid & _SETTABLE | given, mode, 0, 0, size, *times)
        inode = self.inodes[number]
        if valid & _HAS_HANDLE or (inode.fids and not inode.place):
            fid = fid if valid & _HAS_HANDLE else inode.fids[-1]
            return self._described(number, self._call(fid, change, _GETATTR)[1])
        return self._described(number, self._on(number, change, _GETATTR)[1])

    def access(self, number: int, body: bytes) -> bytes:
        mode = self._on(number, _GETATTR)[0][2]
        if _U32.unpack_from(body)[0] & ~(mode >> 6):
            raise OSError(errno.EACCES, "the file's mode does not allow it")
        return b""

    def statfs(self, number: int, body: bytes) -> bytes:
        _, block_bytes, *counts, _, name_bytes = self._client.on([], (codec.TSTATFS, ()))[0]
        return _FILE_SYSTEM.pack(*counts, block_bytes, name_bytes, block_bytes)

    def readlink(self, number: int, body: bytes) -> bytes:
        return os.fsencode(self._on(number, (codec.TREADLINK, ()))[0][0])

    def symlink(self, number: int, body: bytes) -> bytes:
        name, target = _names(body)[:2]
        return self._entry(number, name, (codec.TSYMLINK, (name, target, 0)))

    def mknod(self, number: int, body: bytes) -> bytes:
        (mode,), name = _MKNOD.unpack_from(body), _names(body[_MKNOD.size :])[0]
        return self._entry(number, name, (codec.TMKNOD, (name, mode, 0, 0, 0)))

    def mkdir(self, number: int, body: bytes) -> bytes:
        (mode,), name = _MKDIR.unpack_from(body), _names(body[_MKDIR.size :])[0]
        return self._entry(number, name, (codec.TMKDIR, (name, mode, 0)))

    def link(self, number: int, body: bytes) -> bytes:
        (source,), name = _U64.unpack_from(body), _names(body[_U64.size :])[0]
        self._with_two(number, source, lambda fid: (codec.TLINK, (fid, name)))
        return self._entry(number, name)

    def rename(self, number: int, body: bytes) -> bytes:
        (target,), (old, new, *_) = _U64.unpack_from(body), _names(body[_U64.size :])
        self._with_two(number, target, lambda fid: (codec.TRENAMEAT, (old, fid, new)))
        self.inodes.moved((number, old), (target, new))
        return b""

    def unlink(self, number: int, body: bytes, flags: int = 0) -> bytes:
        name = _names(body)[0]
        self._on(number, (codec.TUNLINKAT, (name, flags)))
        self.inodes.moved((number, name), None)
        return b""

    def rmdir(self, number: int, body: bytes) -> bytes:
        return self.unlink(number, body, codec.REMOVE_DIRECTORY)

    def open(self, number: int, body: bytes) -> bytes:
        fid, attributes = self._open(number, (codec.TLOPEN, (_flags(_U32.unpack_from(body)[0]),)))
        inode = self.inodes[number]
        if _identity(attributes) != inode.identity:
            self._call(fid, (codec.TCLUNK, ()))
            raise _replaced()
        inode.fids.append(fid)
        return _OPENED.pack(fid)

    def create(self, number: int, body: bytes) -> bytes:
        (flags, mode), name = _CREATE.unpack_from(body), _names(body[_CREATE.size :])[0]
        fid, attributes = self._open(number, (codec.TLCREATE, (name, _flags(flags), mode, 0)))
        return self._found(number, name, attributes, fid) + _OPENED.pack(fid)

    def release(self, number: int, body: bytes) -> bytes:
        (fid,) = _U64.unpack_from(body)
        self.writes.forget(fid)
        with suppress(OSError):
            self.inodes[number].fids.remove(fid)
        self._call(fid, (codec.TCLUNK, ()))
        return b""

    def read(self, number: int, body: bytes) -> bytes:
        fid, offset, count = _TRANSFER.unpack_from(body)
        return bytes(self._call(fid, (codec.TREAD, (offset, count)))[0][0])

    def write(self, number: int, body: bytes) -> bytes:
        fid, offset, count = _TRANSFER.unpack_from(body)
        self.writes.add(fid, offset, body[_TRANSFER.size :])
        return _WRITTEN.pack(count)

    def flush(self, number: int, body: bytes) -> bytes:
        self.writes.check(_U64.unpack_from(body)[0])
        return b""

    def fsync(self, number: int, body: bytes) -> bytes:
        self._call(_U64.unpack_from(body)[0], (codec.TFSYNC, (0,)))
        return self.flush(number, body)

    def readdir(self, number: int, body: bytes) -> bytes:
        fid, offset, room = _TRANSFER.unpack_from(body)
        entries = [(1, at, stat.S_IFDIR >> 12, name) for at, name in enumerate(_DOTS, 1)][offset:]
        request = codec.TREADDIR, (max(offset - len(_DOTS), 0), room)
        data, at = self._call(fid, request)[0][0], 0
        while at < len(data):
            (qid, following, kind, name), at = codec.LINUX_ENTRY.unpack(data, at)
            entries.append((_serial(qid), following + len(_DOTS), kind, name))
        reply = b""
        for serial, following, kind, name in entries:
            raw = os.fsencode(name)
            entry = _DIRECTORY_ENTRY.pack(serial, following, len(raw), kind) + raw
            if len(reply) + len(entry := entry + bytes(-len(entry) % 8)) > room:
                break
            reply += entry
        return reply

    def _on(self, number: int, *calls: Message) -> list[Fields]:
        return self._client.on(self.inodes.names(number), *calls)

    def _call(self, fid: int, *calls: Message) -> list[Fields]:
        return self._client.call(*with_fid(fid, *calls))

    def _with_two(self, first: int, second: int, call: Callable[[int], Message]) -> None:
        client, fids = self._client, (self._client.new_fid(), self._client.new_fid())
        client.call(
            client.walk(fids[0], self.inodes.names(first)),
            client.walk(fids[1], self.inodes.names(second)),
            *with_fid(fids[0], call(fids[1])),
            *((codec.TCLUNK, (fid,)) for fid in fids),
        )

    def _open(self, number: int, opening: Message) -> tuple[int, Fields]:
        client, fid = self._client, self._client.new_fid()
        walk = client.walk(fid, self.inodes.names(number))
        try:
            return fid, client.call(walk, *with_fid(fid, opening, _GETATTR))[-1]
        except OSError:
            with suppress(OSError):
                self._call(fid, (codec.TCLUNK, ()))
            raise

    def _entry(self, number: int, name: str, making: Message | None = None) -> bytes:
        if making:
            self._on(number, making)
        names = [*self.inodes.names(number), name]
        return self._found(number, name, self._client.on(names, _GETATTR)[0])

    def _found(self, directory: int, name: str, attributes: Fields, *fids: int) -> bytes:
        inode = self.inodes.found((directory, name), _identity(attributes))
        inode.fids += fids
        valid_s = DIRECTORY_NAME_S if stat.S_ISDIR(attributes[2]) else 0
        return _ENTRY_HEAD.pack(inode.number, valid_s) + self._packed(attributes)

    def _described(self, number: int, attributes: Fields) -> bytes:
        if _identity(attributes) != self.inodes[number].identity:
            raise _replaced()
        return _ATTRIBUTES_HEAD + self._packed(attributes)

    def _packed(self, attributes: Fields) -> bytes:
        _, qid, mode, _, _, links, _, size, _, blocks, *times = attributes
        seconds, fractions = times[0:6:2], times[1:6:2]
        return _ATTRIBUTES.pack(
            *(_serial(qid), size, blocks, *seconds, *fractions),
            *(mode, links, *self._owner, 0, _BLOCK_BYTES),
        )


def _names(body: bytes) -> list[str]:
    return os.fsdecode(body).split("\0")


def _flags(ours: int) -> int:
    return sum(sent for flag, sent in _FLAGS.items() if ours & flag) | ours & os.O_ACCMODE


def _identity(attributes: Fields) -> tuple[int, bytes]:
    """A file that is replaced is another file. A directory is whichever has that name."""
    _, qid, mode, *_ = attributes
    return stat.S_IFMT(mode), b"" if stat.S_ISDIR(mode) else qid


def _replaced() -> OSError:
    return OSError(errno.ESTALE, "it has been replaced, and the kernel will look again")


def _serial(qid: bytes) -> int:
    return int.from_bytes(qid[5:], "little")


OPERATIONS: dict[int, Callable[[Operations, int, bytes], bytes]] = {
    Op.LOOKUP: Operations.lookup,
    Op.GETATTR: Operations.getattr,
    Op.SETATTR: Operations.setattr,
    Op.ACCESS: Operations.access,
    Op.STATFS: Operations.statfs,
    Op.READLINK: Operations.readlink,
    Op.SYMLINK: Operations.symlink,
    Op.MKNOD: Operations.mknod,
    Op.MKDIR: Operations.mkdir,
    Op.LINK: Operations.link,
    Op.RENAME: Operations.rename,
    Op.UNLINK: Operations.unlink,
    Op.RMDIR: Operations.rmdir,
    Op.CREATE: Operations.create,
    Op.READ: Operations.read,
    Op.WRITE: Operations.write,
    Op.FLUSH: Operations.flush,
    Op.READDIR: Operations.readdir,
    **dict.fromkeys((Op.OPEN, Op.OPENDIR), Operations.open),
    **dict.fromkeys((Op.RELEASE, Op.RELEASEDIR), Operations.release),
    **dict.fromkeys((Op.FSYNC, Op.FSYNCDIR), Operations.fsync),
}

"""A 9P2000.L server for one directory. It has no transport, and trusts nothing that it is sent.

A handler takes the fields of a request, and returns those of the reply.
"""

import errno
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from uemfs.export.beneath import Beneath, Names, path_of, reopen
from uemfs.export.wire import MAX_DATA_BYTES
from uemfs.ninep import codec, records
from uemfs.ninep.codec import Fields

MAX_FIDS = 4096
MAX_REPLY_BYTES = MAX_DATA_BYTES + (64 << 10)  # to one batch of requests

_QID = struct.Struct("<BIQ")
_QID_TYPES = {stat.S_IFDIR: 0x80, stat.S_IFLNK: 0x02}
_FLAGS = {codec.LINUX_TRUNCATE: os.O_TRUNC, codec.LINUX_APPEND: os.O_APPEND}
_PERMISSIONS = 0o1777  # a job makes nothing set-user-id on its caller's machine
_SET_TIMES = codec.SET_ATIME | codec.SET_MTIME
_NS = 10**9
_READING = (
    *(codec.TVERSION, codec.TATTACH, codec.TWALK, codec.TCLUNK, codec.TREAD, codec.TREADDIR),
    *(codec.TGETATTR, codec.TSTATFS, codec.TREADLINK),
)


@dataclass(eq=False)
class _ServedFid:
    names: Names
    descriptor: int = -1  # once open
    listing: Sequence[bytes] = ()

    def __del__(self) -> None:
        """Only now, since a request in another thread may outlast the clunk."""
        if self.descriptor >= 0:
            with suppress(OSError):
                os.close(self.descriptor)


class FileServer:
    """One client's fids. Any number of threads may call at once."""

    def __init__(self, beneath: Beneath, read_only: bool = False) -> None:
        self._beneath, self._is_read_only = beneath, read_only
        self._fids: dict[int, _ServedFid] = {}

    @property
    def has_open_files(self) -> bool:
        return any(fid.descriptor >= 0 for fid in list(self._fids.values()))

    def serve(self, requests: bytes) -> bytes:
        """The replies to whole messages, which take effect in their order."""
        framer, replies = codec.Framer(codec.MAX_MESSAGE_BYTES), b""
        framer.feed(requests)
        while frame := framer.pop():
            tag = codec.HEADER.unpack_from(frame)[2]
            try:
                kind, _, fields = codec.LINUX.decode(frame)
                if kind not in _HANDLERS:
                    raise OSError(errno.EOPNOTSUPP, "an export does not offer that")
                if self._is_read_only and not _only_reads(kind, fields):
                    raise OSError(errno.EROFS, "it can only be read")
                reply = codec.LINUX.encode(kind + 1, tag, _HANDLERS[kind](self, *fields))
            except (OSError, ValueError, OverflowError, struct.error) as error:
                number = getattr(error, "errno", None) or errno.EINVAL
                reply = codec.LINUX.encode(codec.RLERROR, tag, (number,))
            replies += reply
            if len(replies) > MAX_REPLY_BYTES:
                raise OSError(errno.E2BIG, "the replies do not fit in one message")
        return replies

    def _find(self, number: int) -> _ServedFid:
        if fid := self._fids.get(number):
            return fid
        raise OSError(errno.EBADF, "there is no such fid")

    def _add(self, number: int, names: Names) -> None:
        if number not in self._fids and len(self._fids) >= MAX_FIDS:
            raise OSError(errno.EMFILE, "there are too many fids")
        self._fids[number] = _ServedFid(names)

    @contextmanager
    def _file(self, number: int) -> Iterator[int]:
        """An open file stays itself, wherever it has gone since."""
        fid = self._find(number)
        if fid.descriptor >= 0:
            yield fid.descriptor
        else:
            with self._beneath.at(fid.names) as descriptor:
                yield descriptor

    @contextmanager
    def _entry(self, number: int, name: str) -> Iterator[int]:
        """The directory in which that name is to be made, changed or removed."""
        with self._beneath.beside(self._beneath.child(self._find(number).names, name)) as place:
            yield place[0]

    def _qid_at(self, names: Names) -> bytes:
        with self._beneath.at(names) as descriptor:
            return _qid(os.fstat(descriptor))

    def _opened(self, number: int, names: Names, descriptor: int) -> Fields:
        self._fids[number] = _ServedFid(names, descriptor)
        return _qid(os.fstat(descriptor)), MAX_DATA_BYTES

    def _version(self, size: int, version: str) -> Fields:
        self._fids.clear()
        known = version if version == codec.LINUX.version else "unknown"
        return min(size, MAX_DATA_BYTES + codec.IO_HEADER_BYTES), known

    def _attach(self, number: int, _auth: int, _user: str, tree: str, _uid: int) -> Fields:
        if tree not in ("", "/"):
            raise OSError(errno.ENOENT, "there is only the one tree")
        self._add(number, ())
        return (self._qid_at(()),)

    def _walk(self, number: int, new: int, steps: list[str]) -> Fields:
        """Unlike walk(5), it fails at any name, so that the client learns why."""
        names, qids = self._find(number).names, []
        for step in steps:
            names = self._beneath.step(names, step)
            qids.append(self._qid_at(names))
        self._add(new, names)
        return (qids,)

    def _clunk(self, number: int) -> Fields:
        if not self._fids.pop(number, None):
            raise OSError(errno.EBADF, "there is no such fid")
        return ()

    def _open(self, number: int, flags: int) -> Fields:
        names = self._find(number).names
        with self._beneath.at(names) as descriptor:
            return self._opened(number, names, reopen(descriptor, _flags(flags)))

    def _create(self, number: int, name: str, flags: int, mode: int, _gid: int) -> Fields:
        names = self._beneath.child(self._find(number).names, name)
        fresh = _flags(flags) | os.O_CREAT | os.O_EXCL
        try:
            with self._entry(number, name) as directory:
                descriptor = os.open(name, fresh, mode & _PERMISSIONS, dir_fd=directory)
        except FileExistsError:
            if flags & codec.LINUX_EXCLUSIVE:
                raise
            with self._beneath.at(names) as existing:
                descriptor = reopen(existing, _flags(flags))
        return self._opened(number, names, descriptor)

    def _read(self, number: int, offset: int, count: int) -> Fields:
        fid = self._find(number)
        return (os.pread(fid.descriptor, min(count, MAX_DATA_BYTES), offset),)

    def _write(self, number: int, offset: int, data: bytes) -> Fields:
        fid = self._find(number)
        return (os.pwrite(fid.descriptor, data, offset),)

    def _fsync(self, number: int, _data_only: int) -> Fields:
        fid = self._find(number)
        os.fsync(fid.descriptor)
        return ()

    def _readdir(self, number: int, offset: int, count: int) -> Fields:
        fid = self._find(number)
        if fid.descriptor < 0:
            raise OSError(errno.EBADF, "open a directory before listing it")
        if not offset:
            fid.listing = list(_listing(fid.descriptor))
        room, end = min(count, MAX_DATA_BYTES), offset
        while end < len(fid.listing) and (room := room - len(fid.listing[end])) >= 0:
            end += 1
        return (b"".join(fid.listing[offset:end]),)

    def _getattr(self, number: int, _wanted: int) -> Fields:
        with self._file(number) as descriptor:
            it = os.fstat(descriptor)
        times = (it.st_atime_ns, it.st_mtime_ns, it.st_ctime_ns)
        return (
            *(codec.BASIC_ATTRIBUTES, _qid(it), it.st_mode, it.st_uid, it.st_gid, it.st_nlink),
            *(it.st_rdev, it.st_size, it.st_blksize, it.st_blocks),
            *(part for ns in times for part in divmod(max(ns, 0), _NS)),
            *(0, 0, 0, 0),
        )

    def _setattr(self, number: int, valid: int, mode: int, *rest: int) -> Fields:
        """The owner stays the caller."""
        _uid, _gid, size, *times = rest
        fid = self._find(number)
        with self._file(number) as descriptor:
            if valid & codec.SET_MODE:
                os.chmod(path_of(descriptor), mode & _PERMISSIONS)
            if valid & codec.SET_SIZE:
                os.truncate(descriptor if fid.descriptor >= 0 else path_of(descriptor), size)
            if valid & _SET_TIMES:
                self._touch(fid.names, descriptor, valid, times)
        return ()

    def _touch(self, names: Names, descriptor: int, valid: int, times: list[int]) -> None:
        def chosen(changes: int, given: int, old_ns: int, seconds: int, ns: int) -> int:
            new_ns = seconds * _NS + ns if valid & given else time.time_ns()
            return new_ns if valid & changes else old_ns

        old = os.fstat(descriptor)
        new = (
            chosen(codec.SET_ATIME, codec.ATIME_GIVEN, old.st_atime_ns, *times[:2]),
            chosen(codec.SET_MTIME, codec.MTIME_GIVEN, old.st_mtime_ns, *times[2:]),
        )
        if stat.S_ISLNK(old.st_mode):
            with self._beneath.beside(names) as (directory, name):
                os.utime(name, ns=new, dir_fd=directory, follow_symlinks=False)
        elif valid & _SET_TIMES == _SET_TIMES and not valid & (
            codec.ATIME_GIVEN | codec.MTIME_GIVEN
        ):
            os.utime(path_of(descriptor))  # by the clock that stamps writes, as make expects
        else:
            os.utime(path_of(descriptor), ns=new)

    def _statfs(self, number: int) -> Fields:
        with self._file(number) as descriptor:
            it = os.fstatvfs(descriptor)
        counts = it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree
        return 0, it.f_frsize, *counts, 0, it.f_namemax

    def _readlink(self, number: int) -> Fields:
        with self._file(number) as descriptor:
            return (os.readlink("", dir_fd=descriptor),)

    def _mkdir(self, number: int, name: str, mode: int, _gid: int) -> Fields:
        with self._entry(number, name) as directory:
            os.mkdir(name, mode & _PERMISSIONS, dir_fd=directory)
            return (_qid(os.lstat(name, dir_fd=directory)),)

    def _symlink(self, number: int, name: str, target: str, _gid: int) -> Fields:
        with self._entry(number, name) as directory:
            os.symlink(target, name, dir_fd=directory)
            return (_qid(os.lstat(name, dir_fd=directory)),)

    def _mknod(self, number: int, name: str, mode: int, *_: int) -> Fields:
        kind = stat.S_IFMT(mode)
        if kind not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise OSError(errno.EPERM, "no device is made in an export")
        with self._entry(number, name) as directory:
            os.mknod(name, kind | mode & _PERMISSIONS, dir_fd=directory)
            return (_qid(os.lstat(name, dir_fd=directory)),)

    def _link(self, number: int, source: int, name: str) -> Fields:
        with (
            self._beneath.beside(self._find(source).names) as (origin, old),
            self._entry(number, name) as directory,
        ):
            os.link(old, name, src_dir_fd=origin, dst_dir_fd=directory, follow_symlinks=False)
        return ()

    def _rename(self, source: int, old: str, number: int, name: str) -> Fields:
        with self._entry(source, old) as origin, self._entry(number, name) as directory:
            os.rename(old, name, src_dir_fd=origin, dst_dir_fd=directory)
        return ()

    def _unlink(self, number: int, name: str, flags: int) -> Fields:
        with self._entry(number, name) as directory:
            (os.rmdir if flags & codec.REMOVE_DIRECTORY else os.unlink)(name, dir_fd=directory)
        return ()


def _only_reads(kind: int, fields: Fields) -> bool:
    return _flags(fields[1]) == os.O_RDONLY if kind == codec.TLOPEN else kind in _READING


def _flags(sent: int) -> int:
    return sum(ours for theirs, ours in _FLAGS.items() if sent & theirs) | sent & os.O_ACCMODE


def _qid(status: os.stat_result) -> bytes:
    path = (status.st_ino ^ status.st_dev << 44) % 2**64  # an export may span file systems
    return _QID.pack(_QID_TYPES.get(stat.S_IFMT(status.st_mode), 0), 0, path)


def _listing(directory: int) -> Iterator[bytes]:
    offset = 0
    for name in os.listdir(directory):
        with suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=directory)
            offset += 1
            yield records.linux_entry(_qid(status), name, status.st_mode, offset)


_HANDLERS: dict[int, Callable[..., Fields]] = {
    codec.TVERSION: FileServer._version,
    codec.TATTACH: FileServer._attach,
    codec.TWALK: FileServer._walk,
    codec.TCLUNK: FileServer._clunk,
    codec.TLOPEN: FileServer._open,
    codec.TLCREATE: FileServer._create,
    codec.TREAD: FileServer._read,
    codec.TWRITE: FileServer._write,
    codec.TFSYNC: FileServer._fsync,
    codec.TREADDIR: FileServer._readdir,
    codec.TGETATTR: FileServer._getattr,
    codec.TSETATTR: FileServer._setattr,
    codec.TSTATFS: FileServer._statfs,
    codec.TREADLINK: FileServer._readlink,
    codec.TMKDIR: FileServer._mkdir,
    codec.TSYMLINK: FileServer._symlink,
    codec.TMKNOD: FileServer._mknod,
    codec.TLINK: FileServer._link,
    codec.TRENAMEAT: FileServer._rename,
    codec.TUNLINKAT: FileServer._unlink,
}

"""One member's files in the runner's directory: KEY.member, KEY.stdout and KEY.stderr."""

import ctypes
import errno
import hashlib
import math
import os
import secrets
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from uemfs.node.shepherd import record
from uemfs.node.shepherd.record import ExitRecord
from uemfs.node.shepherd.system import read_file
from uemfs.node.shepherd.wire import STREAMS
from uemfs.store.boot import boot_id

_RECORD_SUFFIX = ".member"
_NO_ROOM = b"\0"  # a record that is one byte of hole, which even a full disk can hold
_PUNCH_HOLE = 0x02 | 0x01  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_BLOCK_BYTES = 1 << 16  # a multiple of any file system's block

_libc = ctypes.CDLL(None)
_fallocate = getattr(_libc, "fallocate64", _libc.fallocate)
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class MemberRecord(NamedTuple):
    mark: int = 0  # marks its processes; 0: not known
    transient: bool = False
    deadline: float = math.inf  # by time.monotonic, which all processes of one boot share
    kill_grace_s: float = 0.0
    dropped: tuple[int, ...] = (0, 0)
    cgroups: tuple[str, ...] = ()
    exit: ExitRecord | None = None
    takes_limits: bool = True  # its shepherd does; one of 0.1.0 would ignore them


def keys_in(directory: str) -> list[str]:
    names = (name for name in os.listdir(directory) if name.endswith(_RECORD_SUFFIX))
    return [unquote(name.removesuffix(_RECORD_SUFFIX)) for name in names]


def epoch_of(directory: str) -> str:
    """A name that changes when the machine restarts, or the directory is emptied.

    As long as it is the same, no file there can have vanished unnoticed.
    """
    path, new = Path(directory, "era"), secrets.token_hex(4)  # the stored name
    with suppress(OSError, ValueError):
        boot = boot_id()
        earlier_boot, _, epoch = path.read_text().partition(" ") if path.exists() else ("", "", "")
        if earlier_boot == boot and epoch:
            return epoch
        path.write_text(f"{boot} {new}")
    return new


class MemberFiles:
    __slots__ = ("_socket_name", "_stem", "record")

    def __init__(self, directory: str, key: str) -> None:
        self._stem = f"{directory}/{quote(key, safe='')}"
        self.record, self._socket_name = self._stem + _RECORD_SUFFIX, ""

    @property
    def socket_name(self) -> str:
        """Short, and not taken from the record: a member outlives damage to that."""
        if not self._socket_name:
            name = self._stem.rpartition("/")[2].encode()
            self._socket_name = hashlib.blake2b(name, digest_size=16).hexdigest()
        return self._socket_name

    def spool(self, stream: int) -> str:
        return f"{self._stem}.{STREAMS[stream]}"

    def create(self, new: MemberRecord) -> None:
        """Raise FileExistsError if this key has been used: a command starts at most once."""
        cgroups = os.fsencode("\0".join(new.cgroups))
        content = _header(new, cgroups).ljust(record.CGROUPS_AT, b"\0") + cgroups
        descriptor = os.open(self.record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        except OSError as error:
            os.ftruncate(descriptor, 0)
            if error.errno == errno.ENOSPC:
                os.ftruncate(descriptor, len(_NO_ROOM))
            raise
        finally:
            os.close(descriptor)

    def open_for_shepherd(self, streams: Iterable[int], uid: int | None) -> list[int]:
        """The record, and then those streams' new spools. A shepherd may lack the right to."""
        descriptors = [os.open(self.record, os.O_WRONLY)]
        try:
            for stream in streams:
                descriptors.append(os.open(self.spool(stream), os.O_WRONLY | os.O_CREAT, 0o600))
                if uid:  # the owner says in whose share it counts
                    os.fchown(descriptors[-1], uid, -1)
        except OSError:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        return descriptors

    def load(self) -> MemberRecord:
        """Raise OSError if the record is missing, damaged or of a later release."""
        content = read_file(self.record)
        if content == _NO_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with suppress(struct.error, IndexError):
            magic, version, mark, transient, deadline, grace_s = record.HEADER.unpack_from(content)
            if magic == record.MAGIC and version > record.VERSION:
                raise OSError(
                    errno.EPROTO, f"its format {version} is that of a later release: upgrade uemfs"
                )
            header, cgroups = content[: record.HEADER.size], content[record.CGROUPS_AT :]
            (checksum,) = record.CHECKSUM.unpack_from(content, len(header))
            if magic == record.MAGIC and checksum == zlib.crc32(header + cgroups):
                ended = ExitRecord.unpack(content[record.EXIT_AT : record.CGROUPS_AT])
                return MemberRecord(
                    mark,
                    transient,
                    deadline,
                    grace_s,
                    record.DROPPED.unpack_from(content, record.DROPPED_AT),
                    tuple(filter(None, os.fsdecode(cgroups).split("\0"))),
                    ended if ended.state else None,
                    version >= record.TAKES_LIMITS,
                )
        raise OSError(errno.EBADMSG, "it is damaged")

    def show_no_start(self) -> bool:
        """Whether no shepherd has come as far as starting the member."""
        content = b""
        with suppress(FileNotFoundError):
            content = read_file(self.record)
        if content:
            is_unmarked = content[record.BEGUN_AT : record.BEGUN_AT + 1] == b"\0"
            return is_unmarked and content.startswith(record.MAGIC)
        return not any(os.path.exists(self.spool(it)) for it in (0, 1))

    def save_header(self, changed: MemberRecord) -> None:
        with _opened(self.record, os.O_WRONLY) as descriptor:
            os.pwrite(descriptor, _header(changed, os.fsencode("\0".join(changed.cgroups))), 0)

    def save_exit(self, ended: ExitRecord) -> None:
        with suppress(OSError), _opened(self.record, os.O_WRONLY) as descriptor:
            ExitRecord.write(descriptor, ended.pack())

    def ended_at(self) -> float:
        """Unix time. It is when the record was last changed, which the exit does."""
        with suppress(OSError):
            return min(os.stat(self.record).st_mtime, time.time())
        return time.time()

    def size(self, stream: int) -> int:
        try:
            return os.stat(self.spool(stream)).st_size
        except FileNotFoundError:
            return 0

    def read(self, stream: int, offset: int, count: int) -> bytes:
        """Read output that is known to have been written."""
        with suppress(FileNotFoundError), _opened(self.spool(stream), os.O_RDONLY) as descriptor:
            if data := os.pread(descriptor, count, offset):
                return data
        raise OSError(errno.EIO, f"the output from byte {offset} on is gone from the node's disk")

    def drop(self, stream: int, start: int, dropped: list[int], ended_at: float) -> None:
        """Note what is dropped before freeing it, so that a hole is never read as output."""
        with suppress(OSError):
            with _opened(self.record, os.O_WRONLY) as descriptor:
                os.pwrite(descriptor, record.DROPPED.pack(*dropped), record.DROPPED_AT)
                if ended_at:
                    os.utime(descriptor, (ended_at, ended_at))
            start, end = (each - each % _BLOCK_BYTES for each in (start, dropped[stream]))
            if start < end:
                with _opened(self.spool(stream), os.O_WRONLY) as descriptor:
                    _fallocate(descriptor, _PUNCH_HOLE, start, end - start)

    def delete(self) -> None:
        for path in (*map(self.spool, range(len(STREAMS))), self.record):
            with suppress(FileNotFoundError):
                os.unlink(path)


def _header(it: MemberRecord, cgroups: bytes) -> bytes:
    """With its checksum."""
    fields = it.mark, it.transient, it.deadline, it.kill_grace_s
    header = record.HEADER.pack(record.MAGIC, record.VERSION, *fields)
    return header + record.CHECKSUM.pack(zlib.crc32(header + cgroups))


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

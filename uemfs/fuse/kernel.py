"""Headers, replies and the opening exchange of the kernel's FUSE protocol (linux/fuse.h)."""

import contextlib
import mmap
import os
import struct
from enum import IntEnum

MAX_TRANSFER_BYTES = 1 << 20
MAX_REQUEST_BYTES = MAX_TRANSFER_BYTES + 4096


class Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    FSYNCDIR = 30
    ACCESS = 34
    CREATE = 35
    INTERRUPT = 36
    BATCH_FORGET = 42
    RENAME2 = 45


_REQUEST = struct.Struct("=4xIQ8xI4xI4x")  # opcode, unique, uid, pid
_INODE = struct.Struct("=16xQ")
_REPLY = struct.Struct("=IiQ")  # length, error, unique
_INIT = struct.Struct("=4xIII")  # minor version, readahead, flags
_INIT_REPLY = struct.Struct("=IIIIHHIIH34x")
_RELEASE = struct.Struct("=8xI")  # the flags of the open
_FORGET, _BATCH_ITEM = struct.Struct("=Q"), struct.Struct("=QQ")  # lookups; inode and lookups
_BATCH_HEAD_BYTES = 8
_INTERRUPT = struct.Struct("=Q")
_INVALIDATION = struct.Struct("=IiQQqq")  # a reply's header, inode, offset, length
_NOTIFY_INVAL_INODE = 2

_VERSION = 7, 31
_ATOMIC_O_TRUNC, _BIG_WRITES, _PARALLEL_DIROPS, _MAX_PAGES = 1 << 3, 1 << 5, 1 << 18, 1 << 22
# Releases are background requests. Any beyond this many would be held back and overtaken.
_MAX_BACKGROUND = 0xFFFF


def receive(device: int, buffer: memoryview) -> bytes:
    """Wait for the next request. Raises OSError once it is unmounted."""
    while True:
        try:
            return bytes(buffer[: os.readv(device, [buffer])])
        except FileNotFoundError:  # withdrawn while it was being read
            continue


def send(device: int, reply: bytes) -> None:
    with contextlib.suppress(OSError):  # answered already, or unmounted
        os.write(device, reply)


def header(request: bytes) -> tuple[int, int, int, int]:
    """The opcode, the request's number, and the caller's uid and thread id."""
    return _REQUEST.unpack_from(request)


def subject(request: bytes) -> tuple[int, bytes]:
    """The number of the inode that it is about, and all that follows the header."""
    return _INODE.unpack_from(request)[0], request[_REQUEST.size :]


def stale_attributes(request: bytes) -> bytes:
    """A notice that makes the kernel pass on the answer to this GETATTR and keep none of it."""
    inode = _INODE.unpack_from(request)[0]
    return _INVALIDATION.pack(_INVALIDATION.size, _NOTIFY_INVAL_INODE, 0, inode, -1, 0)


def interrupted_request(request: bytes) -> int:
    return int(_INTERRUPT.unpack_from(request, _REQUEST.size)[0])


def forgotten(request: bytes) -> list[tuple[int, int]]:
    """Of a FORGET or BATCH_FORGET: each inode, and how many of its lookups the kernel drops."""
    inode, body = subject(request)
    if header(request)[0] == Op.FORGET:
        return [(inode, _FORGET.unpack_from(body)[0])]
    return list(_BATCH_ITEM.iter_unpack(body[_BATCH_HEAD_BYTES:]))


def releases_a_writer(request: bytes) -> bool:
    (flags,) = _RELEASE.unpack_from(request, _REQUEST.size)
    return bool(flags & os.O_ACCMODE != os.O_RDONLY)


def looked_up_name(request: bytes) -> bytes:
    return request[_REQUEST.size : -1]


def with_name(lookup: bytes, name: bytes) -> bytes:
    rest = lookup[4 : _REQUEST.size] + name + b"\0"
    return struct.pack("=I", 4 + len(rest)) + rest


def reply(unique: int, body: bytes) -> bytes:
    return _REPLY.pack(_REPLY.size + len(body), 0, unique) + body


def refuse(device: int, unique: int, number: int) -> None:
    """Answer with an errno. The kernel rejects any later answer, and libfuse then undoes it."""
    send(device, _REPLY.pack(_REPLY.size, -number, unique))


def init_reply(request: bytes, transfer_bytes: int) -> bytes:
    """libfuse would give one, but before 3.17 it never asks for lookups in parallel."""
    minor, readahead, offered = _INIT.unpack_from(request, _REQUEST.size)
    terms = _INIT_REPLY.pack(
        _VERSION[0],
        min(minor, _VERSION[1]),
        readahead,
        offered & (_ATOMIC_O_TRUNC | _BIG_WRITES | _PARALLEL_DIROPS | _MAX_PAGES),
        _MAX_BACKGROUND,
        _MAX_BACKGROUND,  # the congestion threshold
        transfer_bytes,
        1,  # the granularity of times, in nanoseconds
        transfer_bytes // mmap.PAGESIZE,
    )
    return reply(header(request)[1], terms)

"""How each dialect describes a file: qids, stat records and directory entries."""

import hashlib
import os
import stat
import struct
import time

from uemfs.ninep import codec
from uemfs.ninep.codec import Fields, Layout, put_text

_BLOCK_BYTES = 4096
_SECTOR_BYTES = 512
_NAME_BYTES = 255
_V9FS_MAGIC = 0x01021997
_PLAIN_DIRECTORY = 0x8000_0000
_DIRECTORY_QID, _FILE_QID = b"\x80\0\0\0\0", b"\0\0\0\0\0"  # type, and version 0: do not cache
_KEEP_MODE, _KEEP_LENGTH = 2**32 - 1, 2**64 - 1
_SET_MODE_OR_OWNER = codec.SET_MODE | codec.SET_UID | codec.SET_GID

# size, type, device, qid, mode, atime, mtime, length, name, owner, group, last writer
_STAT = Layout("HHIqIIIQtttt")
_STAT_HEAD = struct.Struct("<HHI13sIIIQ")
_LINUX_ENTRY_HEAD = struct.Struct("<13sQB")
_MODE = struct.Struct("<I")

FILE_SYSTEM = (_V9FS_MAGIC, _BLOCK_BYTES, 0, 0, 0, 0, 0, 0, _NAME_BYTES)


def qid(parent: bytes, name: str, mode: int) -> bytes:
    """The same for one path on every server and in every run."""
    path = hashlib.blake2s(parent + put_text(name), digest_size=8).digest()
    return (_DIRECTORY_QID if stat.S_ISDIR(mode) else _FILE_QID) + path


def plain_stat(
    qid: bytes, name: str, mode: int, size: int, user: str, modified_ns: int | None = None
) -> bytes:
    texts = put_text(name) + put_text(user) * 3
    bits = mode & 0o777 | (_PLAIN_DIRECTORY if stat.S_ISDIR(mode) else 0)
    seconds = min(_moment(modified_ns)[0], 2**32 - 1)
    length = _STAT_HEAD.size + len(texts) - 2  # the length leaves itself out
    return _STAT_HEAD.pack(length, 0, 0, qid, bits, seconds, seconds, size) + texts


def linux_attributes(
    qid: bytes, mode: int, size: int, ids: tuple[int, int], modified_ns: int | None
) -> Fields:
    sizes = (size, _BLOCK_BYTES, -(-size // _SECTOR_BYTES))
    times = _moment(modified_ns) * 3
    links, device, unused = 1, 0, (0, 0, 0, 0)
    return (codec.BASIC_ATTRIBUTES, qid, mode, *ids, links, device, *sizes, *times, *unused)


def _moment(modified_ns: int | None) -> tuple[int, int]:
    return (int(time.time()), 0) if modified_ns is None else divmod(modified_ns, 10**9)


def linux_entry(qid: bytes, name: str, mode: int, next_offset: int) -> bytes:
    return _LINUX_ENTRY_HEAD.pack(qid, next_offset, stat.S_IFMT(mode) >> 12) + put_text(name)


def native_entry(name: str, mode: int) -> bytes:
    return _MODE.pack(mode) + put_text(name)


def plain_change(record: bytes) -> tuple[bool, int | None]:
    """Whether a Twstat changes the name, mode or owner; and the size that it sets, if any."""
    (_, _, _, _, mode, _, _, size, name, owner, group, _), _ = _STAT.unpack(record, 0)
    alters = bool(mode != _KEEP_MODE or name or owner or group)
    return alters, None if size == _KEEP_LENGTH else size


def linux_change(valid: int, size: int) -> tuple[bool, int | None]:
    """The same, of a Tsetattr."""
    return bool(valid & _SET_MODE_OR_OWNER), size if valid & codec.SET_SIZE else None


def explain(error: OSError) -> str:
    """An error's message, in text that can be encoded."""
    text = error.strerror or str(error) or os.strerror(error.errno or 0)
    return str(text).encode("utf-8", "backslashreplace").decode()

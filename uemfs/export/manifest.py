"""The list of what is staged. Files are cut into blocks, each known by its digest."""

import errno
import hashlib
import os
import stat

import msgspec

from uemfs.export.wire import MAX_DATA_BYTES
from uemfs.model.export import is_plain

BLOCK_BYTES = MAX_DATA_BYTES
DIGEST_BYTES = 32
MAX_ENTRIES = 200_000
MAX_MANIFEST_BYTES = 64 << 20


class ManifestEntry(msgspec.Struct, frozen=True, array_like=True):
    path: bytes
    mode: int
    mtime_ns: int
    size: int = 0
    content: bytes = b""  # the digests of a file's blocks, or the target of a link


def digest_of(block: bytes) -> bytes:
    return hashlib.sha256(block).digest()


def split(digests: bytes) -> list[bytes]:
    return [digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)]


def encode(entries: list[ManifestEntry]) -> bytes:
    return msgspec.msgpack.encode(entries)


def decode(data: bytes) -> list[ManifestEntry]:
    """Entries that are safe to make, parents first: none lies beneath a link or a file."""
    try:
        listed = msgspec.msgpack.decode(data, type=list[ManifestEntry])
    except msgspec.DecodeError as error:
        raise _malformed(str(error)) from None
    if len(listed) > MAX_ENTRIES:
        raise OSError(errno.E2BIG, f"at most {MAX_ENTRIES:,} files may be staged")
    return checked(listed)


def checked(listed: list[ManifestEntry]) -> list[ManifestEntry]:
    """Of several entries for one path, the last counts."""
    entries = {entry.path: entry for entry in listed}
    for path, entry in entries.items():
        if not (is_plain(path) and 0 <= entry.mode < 1 << 16 and _has_content(entry)):
            raise _malformed(f"its entry for {os.fsdecode(path)[:200]!r} makes no sense")
        above = path
        while (above := above.rpartition(b"/")[0]) and above not in entries:
            pass
        if above and not stat.S_ISDIR(entries[above].mode):
            raise OSError(
                errno.ENOTDIR,
                f"{os.fsdecode(path)} lies beneath {os.fsdecode(above)}, which is staged as a link"
                " or a file; stage it by its real path",
            )
    return sorted(entries.values(), key=lambda entry: entry.path)


def _has_content(entry: ManifestEntry) -> bool:
    if stat.S_ISREG(entry.mode):
        return (
            entry.size >= 0 and len(entry.content) == -(-entry.size // BLOCK_BYTES) * DIGEST_BYTES
        )
    if stat.S_ISLNK(entry.mode):
        return not entry.size and bool(entry.content) and b"\0" not in entry.content
    return not entry.size and stat.S_ISDIR(entry.mode)


def _malformed(why: str) -> OSError:
    return OSError(errno.EPROTO, f"the list of staged files is malformed: {why}")

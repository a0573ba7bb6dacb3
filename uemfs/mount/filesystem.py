"""The operations that mfusepy calls. One that is absent here is answered by libfuse."""

import errno
import itertools
import os
import stat
import time
from typing import Protocol

from uemfs.mount.calls import serving
from uemfs.mount.handles import CloneHandle, Handle, open_handle
from uemfs.mount.kernel import Op
from uemfs.mount.loop import without_aliases
from uemfs.mount.users import Users

_BLOCK_BYTES = 4096
_OUTPUTS = "/stdout", "/stderr"
_OUTPUT_BLOCK_BYTES = 512 << 10  # `cat` and `cp` read so much at once
_MAX_NAME_BYTES = 1024  # the kernel's limit for FUSE


class FileInfo(Protocol):
    flags: int
    fh: int
    direct_io: bool
    noflush: bool


class Filesystem:
    use_ns = True

    def __init__(self, users: Users, mountpoint: str) -> None:
        self._users = users
        self._mountpoint = mountpoint
        self._handles: dict[int, Handle] = {}
        self._numbers = itertools.count(1)
        self._common = {
            "st_uid": os.geteuid(),
            "st_gid": os.getegid(),
            "st_nlink": 1,  # tells `find` that subdirectories are not counted
            **dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), time.time_ns()),
        }

    def getattr(self, path: str, _info: FileInfo | None = None) -> dict[str, int]:
        path = _in_tree(path)
        mode, size = self._mode_and_size(path)
        return {
            "st_mode": mode,
            "st_ino": _inode(path),
            "st_size": size,
            "st_blksize": _OUTPUT_BLOCK_BYTES if path.endswith(_OUTPUTS) else _BLOCK_BYTES,
            "st_blocks": -(-size // 512),  # with fewer, `cp` would look for holes
            **self._common,
        }

    def access(self, path: str, wanted: int) -> None:
        mode, _ = self._mode_and_size(_in_tree(path))
        if wanted & ~(mode >> 6):
            raise OSError(errno.EACCES, "the file's mode does not allow it")

    def readdir(self, path: str, _number: int) -> list[tuple[str, dict[str, int], int]]:
        path = _in_tree(path)
        entries = self._users.get(serving.call.uid).session.listdir(path)
        dots = [(".", stat.S_IFDIR), ("..", stat.S_IFDIR)]
        return [
            (name, {"st_mode": mode, "st_ino": _inode(f"{path}/{name}".lstrip("/"))}, 0)
            for name, mode in dots + entries
        ]

    def open(self, path: str, info: FileInfo) -> None:
        call = serving.call
        user = self._users.get(call.uid)
        handle = open_handle(user, _in_tree(path), info.flags, call, self._mountpoint)
        info.fh = next(self._numbers)
        info.direct_io = info.noflush = True
        self._handles[info.fh] = handle

    def read(self, _path: str, count: int, offset: int, info: FileInfo) -> bytes:
        return self._handles[info.fh].read(offset, count, serving.call)

    def write(self, _path: str, data: bytes, offset: int, info: FileInfo) -> int:
        handle = self._handles[info.fh]
        count = handle.write(data, serving.call)
        if isinstance(handle, CloneHandle):
            handle.moved_to(offset + count)
        return count

    def release(self, _path: str, info: FileInfo) -> None:
        self._handles.pop(info.fh).close()

    def create(self, _path: str, _mode: int, _info: FileInfo) -> None:
        raise OSError(errno.ENOENT, "there is no such file, and none can be made")

    def truncate(self, _path: str, _length: int) -> None:
        """Programs do this before they write. There is never anything to cut."""

    def utimens(self, _path: str, _times: object) -> None:
        """Accepted and ignored, like the next two, so that `cp -p` can write to a file."""

    def chmod(self, _path: str, _mode: int) -> None:
        pass

    def chown(self, _path: str, _uid: int, _gid: int) -> None:
        pass

    def statfs(self, _path: str) -> dict[str, int]:
        return {"f_bsize": _BLOCK_BYTES, "f_frsize": _BLOCK_BYTES, "f_namemax": _MAX_NAME_BYTES}

    def _mode_and_size(self, path: str) -> tuple[int, int]:
        if not path:  # `df` and the like must not wait for a server
            return stat.S_IFDIR | 0o555, 0
        call = serving.call
        user = self._users.get(call.uid)
        return user.look_up(path, call.pid) if call.opcode == Op.LOOKUP else user.describe(path)


def _in_tree(path: str) -> str:
    return without_aliases(path).removeprefix("/")


def _inode(path: str) -> int:
    """The same for all of a path's aliases, or `cp` would say that the file was replaced."""
    return hash(path) % (2**63 - 1) + 1

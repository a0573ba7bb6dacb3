"""The operations that mfusepy calls. One that is absent here is answered by libfuse."""

import errno
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from uemfs.client.files import is_in_cwd
from uemfs.client.own_job import SELF, job_of
from uemfs.fuse.calls import serving
from uemfs.fuse.kernel import Op
from uemfs.mount import links
from uemfs.mount.aliases import Aliases, is_alias, without_aliases
from uemfs.mount.cancelling import may_block
from uemfs.mount.handles import STREAMS, CwdHandle, MountCloneHandle, MountHandle, open_handle
from uemfs.mount.users import User, Users
from uemfs.ninep.incomplete import Incomplete

_BLOCK_BYTES = 4096
_OUTPUTS = "/stdout", "/stderr"
_OUTPUT_BLOCK_BYTES = 512 << 10  # `cat` and `cp` read so much at once
_MAX_NAME_BYTES = 1024  # the kernel's limit for FUSE
_ENDLESS_BYTES = 1 << 50
_REMEMBERED_STATS = 4096
_DOTS = [(".", stat.S_IFDIR), ("..", stat.S_IFDIR)]


class FileInfo(Protocol):
    flags: int
    fh: int
    lock_owner: int
    direct_io: bool
    noflush: bool


class Filesystem:
    """A `name` is libfuse's path, and a `path` is the tree's."""

    use_ns = True
    aliases: Aliases  # once it is mounted

    def __init__(
        self, users: Users, mountpoint: str, top: Sequence[str], is_read_only: bool
    ) -> None:
        """`top` is the path of the directory that it shows."""
        self._users, self._is_read_only = users, is_read_only
        self._top = "".join(f"/{name}" for name in top)
        self._mountpoint = mountpoint
        self._handles: dict[int, MountHandle] = {}
        self._on_release: dict[int, Callable[[], None]] = {}
        self._listings: dict[int, tuple[list[tuple[str, int]], int]] = {}  # entries and errno
        self._last_stats: dict[int, tuple[str, int]] = {}  # each caller's path and size
        self._started_ns = time.time_ns()
        self._numbers = itertools.count(1)
        self._common = {
            "st_uid": os.geteuid(),
            "st_gid": os.getegid(),
            "st_nlink": 1,  # tells `find` that subdirectories are not counted
            **dict.fromkeys(("st_atime", "st_ctime"), self._started_ns),
        }

    def getattr(self, name: str, info: FileInfo | None = None) -> dict[str, int]:
        path, opcode = self._in_tree(name), serving.call.opcode
        size, modified_ns = 0, time.time_ns()
        if name == "/":  # `df` and the like must not wait for a server
            mode = stat.S_IFDIR | 0o555
        elif is_in_cwd(path):
            mode, size, modified_ns = self._user().session.repeat(lambda it: it.dated_stat(path))
            return self._attributes(name, mode, size, modified_ns, _OUTPUT_BLOCK_BYTES)
        elif path == SELF:
            mode, size = links.MODE, len(job_of(serving.call.pid))
        elif opcode == Op.LOOKUP:
            mode = self._user().look_up(path, serving.call.pid)
        else:
            mode = self._user().mode(path)
        if links.is_link(self._top + without_aliases(name), mode):
            mode, size = links.MODE, len(links.target(name))
        elif stat.S_ISREG(mode) and opcode == Op.LOOKUP:
            size = self._first_size(name, mode)
        elif stat.S_ISREG(mode):
            self.aliases.lookup_ended(name)
            if handle := self._handles[info.fh] if info else self.aliases.handle(name):
                size, modified_ns = handle.size(), handle.opened_ns
            else:
                mode, measured = self._user().measure(path)
                size = measured or 0
                self._note_stat(path, size if _is_generated(path, mode) else 0)
            if not size and not info:  # with `info` it is lseek, which uses what the kernel keeps
                self.aliases.keep_size()
        modified_ns = modified_ns if _is_generated(path, mode) else self._started_ns
        block_bytes = _OUTPUT_BLOCK_BYTES if path.endswith(_OUTPUTS) else _BLOCK_BYTES
        return self._attributes(name, mode, size, modified_ns, block_bytes)

    def _attributes(
        self, name: str, mode: int, size: int, modified_ns: int, block_bytes: int
    ) -> dict[str, int]:
        return {
            "st_mode": mode,
            "st_ino": _inode(without_aliases(name)),
            "st_size": size,
            "st_blksize": block_bytes,
            "st_blocks": -(-size // 512),  # with fewer, `cp` would look for holes
            "st_mtime": modified_ns,
            **self._common,
        }

    def readlink(self, name: str) -> str:
        return job_of(serving.call.pid) if self._in_tree(name) == SELF else links.target(name)

    def access(self, name: str, wanted: int) -> None:
        path = self._in_tree(name)
        if is_in_cwd(path):  # whose modes change
            mode = self._user().ask_mode(path) & ~0o222
        else:
            mode = 0o555 if name == "/" else self._user().mode(path)
        if stat.S_ISREG(mode):  # its lookup did not ask whether it is still there
            self.aliases.lookup_ended(name)
            self._user().ask_mode(path)
        if wanted & ~(mode >> 6):
            raise OSError(errno.EACCES, "the file's mode does not allow it")

    def opendir(self, _name: str) -> int:
        return next(self._numbers)

    def readdir_with_offset(
        self, name: str, offset: int, number: int
    ) -> Iterator[tuple[str, dict[str, int], int]]:
        """If some entries are missing, the error takes the place of the end."""
        if not offset or number not in self._listings:
            try:
                self._listings[number] = (
                    _DOTS + self._user().session.listdir(self._in_tree(name)),
                    0,
                )
            except Incomplete as error:
                self._listings[number] = _DOTS + error.found, error.errno or errno.EIO
            except FileNotFoundError:
                if name != "/":
                    raise
                self._listings[number] = _DOTS, 0  # nothing matches the mount's path for now
        entries, failure = self._listings[number]
        if failure and offset >= len(entries):
            raise OSError(failure, "some entries are missing")
        for index in range(offset, len(entries)):
            entry, mode = entries[index]
            path = f"{name.rstrip('/')}/{entry}"
            mode = links.MODE if links.is_link(self._top + path, mode) else mode
            yield entry, {"st_mode": mode, "st_ino": _inode(path)}, index + 1

    def releasedir(self, _name: str, number: int) -> None:
        self._listings.pop(number, None)

    @may_block
    def open(self, name: str, info: FileInfo) -> None:
        call = serving.call
        self.aliases.lookup_ended(name)
        is_clone = os.path.basename(self._in_tree(name)).lower() == "clone"
        if self._is_read_only and is_clone and not is_in_cwd(self._in_tree(name)):
            raise OSError(errno.EROFS, "even a read of it makes a job")
        handle = open_handle(self._user(), self._in_tree(name), info.flags, call, self._mountpoint)
        path, size = self._last_stats.pop(call.pid, ("", 0))
        handle.expected = size if path == self._in_tree(name) else 0
        info.fh = next(self._numbers)
        info.direct_io = info.noflush = True
        self._handles[info.fh] = handle
        self._on_release[info.fh] = self.aliases.opened(name, handle)

    @may_block
    def read(self, name: str, count: int, offset: int, info: FileInfo) -> bytes:
        handle, call = self._handles[info.fh], serving.call
        # Only a read by a process has a lock owner.
        if info.lock_owner or isinstance(handle, CwdHandle):
            return handle.read(offset, count, call)
        if handle.is_sized:
            can_fill_pages = is_alias(name) or _is_stream(name)  # whose opens all read alike
        else:
            mode = self._user().mode(self._in_tree(name))
            can_fill_pages = _starts_endless(name, mode) and handle.is_as_expected()
        if not can_fill_pages:  # programs then turn from `sendfile` to `read`
            raise OSError(errno.EINVAL, "the kernel does not know its size")
        return handle.read_pages(offset, count, call)

    @may_block
    def write(self, _name: str, data: bytes, offset: int, info: FileInfo) -> int:
        handle = self._handles[info.fh]
        count = handle.write(data, serving.call)
        if isinstance(handle, MountCloneHandle):
            handle.moved_to(offset + count)
        return count

    def release(self, _name: str, info: FileInfo) -> None:
        self._on_release.pop(info.fh)()
        self._handles.pop(info.fh).close()

    def create(self, name: str, _mode: int, _info: FileInfo) -> None:
        self._refuse_in_cwd(name)
        raise OSError(errno.ENOENT, "there is no such file, and none can be made")

    def truncate(self, name: str, _length: int) -> None:
        """Programs do this before they write. There is never anything to cut."""
        self._refuse_in_cwd(name)

    def utimens(self, name: str, *_values: object) -> None:
        """Accepted and ignored, so that `cp -p` can write to a file."""
        self._refuse_in_cwd(name)

    chmod = chown = utimens

    def statfs(self, _name: str) -> dict[str, int]:
        return {"f_bsize": _BLOCK_BYTES, "f_frsize": _BLOCK_BYTES, "f_namemax": _MAX_NAME_BYTES}

    def _in_tree(self, name: str) -> str:
        return links.in_tree(self._top + without_aliases(name)).strip("/")

    def _refuse_in_cwd(self, name: str) -> None:
        if is_in_cwd(self._in_tree(name)):
            raise OSError(errno.EROFS, "cwd/ can only be read")

    def _user(self) -> User:
        return self._users.get(serving.call.uid)

    def _note_stat(self, path: str, size: int) -> None:
        if len(self._last_stats) >= _REMEMBERED_STATS:
            self._last_stats.clear()
        self._last_stats[serving.call.pid] = path, size

    def _first_size(self, name: str, mode: int) -> int:
        """No program sees a lookup's size, but without an fstat `sendfile` stops there."""
        if _starts_endless(name, mode):
            return _ENDLESS_BYTES
        if is_alias(name):
            return 1
        if self.aliases.look_up_alias(name):
            raise OSError(errno.EALREADY, "the kernel has its answer")
        return (_is_stream(name) and self._user().measure(self._in_tree(name))[1]) or 1


def _starts_endless(name: str, mode: int) -> bool:
    """Not if `>>` could start there, past `ulimit -f`, or if others use the inode's size too."""
    return is_alias(name) and not mode & stat.S_IWUSR


def _is_stream(name: str) -> bool:
    return without_aliases(name).rpartition("/")[2] in STREAMS


def _is_generated(path: str, mode: int) -> bool:
    """Whether its content can change while its size does not, which rsync would miss."""
    return stat.S_ISREG(mode) and not mode & stat.S_IWUSR and not _is_stream(path)


def _inode(path: str) -> int:
    """The same for all of a path's aliases, or `cp` would say that the file was replaced."""
    return hash(path) % (2**63 - 1) + 1

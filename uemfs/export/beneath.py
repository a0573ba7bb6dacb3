"""Reaches the files beneath one directory, and no others.

A file is known by its names, which are followed from the top at every use, one at a time and
through no symbolic link. `..` never reaches the kernel. So neither a link nor a rename, however
it is timed, leads outside, and a directory that is moved out is out of reach from then on.
"""

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager

Names = tuple[str, ...]

MAX_DEPTH = 2048  # as deep as a path of 4,096 bytes goes

_O_PATH = 0o10000000  # which a Python built against an old glibc has no name for
_LOOK = _O_PATH | os.O_NOFOLLOW


class Beneath:
    def __init__(self, directory: str, barred: Collection[str] = ()) -> None:
        """`barred` are the real paths of directories that are not to be entered."""
        self._top = os.open(directory, _O_PATH | os.O_DIRECTORY)
        prefix = os.path.join(os.path.realpath(directory), "")
        self._barred = {
            tuple(it.removeprefix(prefix).split("/")) for it in barred if it.startswith(prefix)
        }

    def close(self) -> None:
        top, self._top = self._top, -1
        os.close(top)

    def child(self, names: Names, name: str) -> Names:
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise OSError(errno.EINVAL, "that is not the name of a file")
        if len(names) >= MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, "the path is too deep")
        if names in self._barred:
            raise OSError(errno.EACCES, "the cluster's own tree is not exported")
        return (*names, name)

    def step(self, names: Names, name: str) -> Names:
        """As in a 9P walk, where the top is its own parent."""
        return names[:-1] if name == ".." else names if name == "." else self.child(names, name)

    @contextmanager
    def at(self, names: Names) -> Iterator[int]:
        """An O_PATH descriptor of the file itself, even if that is a link."""
        descriptor = os.dup(self._top)
        try:
            for name in names:  # from anything but a directory, a link included, it is ENOTDIR
                descriptor, parent = os.open(name, _LOOK, dir_fd=descriptor), descriptor
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def beside(self, names: Names) -> Iterator[tuple[int, str]]:
        """Its directory and its name, for calls that do not follow a link."""
        if not names:
            raise OSError(errno.EBUSY, "the exported directory itself stays where it is")
        with self.at(names[:-1]) as directory:
            yield directory, names[-1]


def path_of(descriptor: int) -> str:
    """A path for calls that take no O_PATH descriptor. It leads to that very file."""
    if stat.S_ISLNK(os.fstat(descriptor).st_mode):
        raise OSError(errno.ELOOP, "a symbolic link is not followed here")
    return f"/proc/self/fd/{descriptor}"


def reopen(descriptor: int, flags: int) -> int:
    path, mode = path_of(descriptor), os.fstat(descriptor).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EACCES, "devices, pipes and sockets are not exported")
    return os.open(path, flags)

"""An attach name, `[v9fs:][ro:]PATH`, and the part of a tree that it gives."""

import errno
import stat
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from uemfs.ninep import limits
from uemfs.ninep.files import Access, Entry, File, Handle
from uemfs.ninep.incomplete import Incomplete

_V9FS, _READ_ONLY = "v9fs", "ro"


class AttachName(NamedTuple):
    path: tuple[str, ...]
    is_read_only: bool
    for_v9fs: bool


def parse_attach_name(text: str) -> AttachName:
    flags = set()
    while (flag := text.partition(":")[0]) in (_V9FS, _READ_ONLY):
        flags.add(flag)
        text = text[len(flag) + 1 :]
    return AttachName(names_in(text), _READ_ONLY in flags, _V9FS in flags)


def names_in(path: str) -> tuple[str, ...]:
    """Of a directory that is to be a root. Raises EINVAL or E2BIG."""
    names = tuple(name for name in path.split("/") if name not in ("", "."))
    if ".." in names or "\0" in path:
        raise OSError(errno.EINVAL, "give the path from the tree's top, with no `..` or NUL in it")
    if len(names) > limits.MAX_DEPTH or len(path) > limits.MAX_PATH_CHARACTERS:
        most = f"{limits.MAX_DEPTH} names and {limits.MAX_PATH_CHARACTERS} characters"
        raise OSError(errno.E2BIG, f"a path may have at most {most}")
    return names


async def root_for(top: File, name: AttachName) -> File:
    """Raises if there is no such directory now."""
    root = top
    if name.path:
        await directory_at(top, name.path)
        root = _Subtree(top, name.path)
    return ReadOnly(root) if name.is_read_only else root


async def directory_at(directory: File, path: Sequence[str]) -> File:
    for name in path:
        directory = await directory.walk_to_root(name)
        if not stat.S_ISDIR(directory.mode):
            raise OSError(errno.ENOTDIR, f"{name[:80]} is a file; name a directory")
    return directory


class _Subtree(File):
    """Its path is walked for each use, so that it shows what is there now."""

    def __init__(self, top: File, path: Sequence[str]) -> None:
        self.mode, self._top, self._path = top.mode, top, path

    async def walk(self, name: str) -> File:
        return await (await directory_at(self._top, self._path)).walk(name)

    async def entries(self) -> Sequence[Entry]:
        try:
            return await (await directory_at(self._top, self._path)).entries()
        except FileNotFoundError:
            return ()


class Wrapper(File):
    """Stands in front of a file. A subclass says what may be walked to, listed and opened."""

    def __init__(self, file: File) -> None:
        self.file, self.mode = file, file.mode
        self.waits_for, self.allocates = file.waits_for, file.allocates

    def shown(self, entry: Entry) -> Entry | None:
        return entry

    async def entries(self) -> Sequence[Entry]:
        try:
            return list(filter(None, map(self.shown, await self.file.entries())))
        except Incomplete as error:
            found = list(filter(None, map(self.shown, error.found)))
            raise Incomplete(error.errno, error.strerror, found) from None

    async def size(self) -> int:
        return await self.file.size()

    async def measure(self) -> int | None:
        return await self.file.measure()


class ReadOnly(Wrapper):
    """Its modes still show what could be written, as on any read-only file system."""

    async def walk(self, name: str) -> File:
        return ReadOnly(await self.file.walk(name))

    async def walk_to_root(self, name: str) -> File:
        return ReadOnly(await self.file.walk_to_root(name))

    async def open(self, access: Access) -> Handle:
        if access.write or self.allocates:
            raise OSError(errno.EROFS, "this view is read-only: it takes no write and makes no job")
        return await self.file.open(replace(access, consumes=False))

"""A job's own directory on the node. `tree/` in it mirrors the paths that the job is to see.

It is filled with the daemon's rights, from entries that `manifest.checked` has passed, while no
user can reach it. All of this blocks.
"""

import errno
import os
import shutil
import stat
import subprocess
import threading
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from uemfs.export.manifest import ManifestEntry
from uemfs.export.namespace import ANCHOR, TREE

_PERMISSIONS = 0o777


class Scratch:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._tree = os.fsencode(directory / TREE)
        self._making = threading.Lock()  # a thread goes on when its task has been cancelled
        self._is_deleted = False

    def lay_out(self, entries: Sequence[ManifestEntry]) -> None:
        """Directories and empty files."""
        with self._making:
            if self._is_deleted:
                return
            # A staged link may lead up here, to other users' jobs and blocks.
            self.directory.parent.mkdir(0o700, exist_ok=True)
            self.directory.parent.chmod(0o700)
            for part in TREE, ANCHOR:
                (self.directory / part).mkdir(parents=True)
            self.directory.chmod(0o755)
            size = sum(entry.size for entry in entries)
            if size > (most := shutil.disk_usage(self.directory).free // 2):
                cause = f"they have {size} bytes, and may take half of the node's free disk: {most}"
                raise OSError(errno.EDQUOT, cause)
            for entry in self._while_wanted(entries):
                self._make(entry)

    def write(self, entry: ManifestEntry, offset: int, block: bytes) -> None:
        with open(self._tree + entry.path, "r+b") as file:
            file.seek(offset)
            file.write(block)

    def finish(self, entries: Sequence[ManifestEntry], owner: tuple[int, int] | None) -> None:
        """Links come only now, so that nothing is written through one."""
        with self._making:
            for entry in self._while_wanted(entries):
                if stat.S_ISLNK(entry.mode):
                    os.symlink(entry.content, self._tree + entry.path)
        if owner:
            made = {b""} | {it for entry in entries for it in _with_parents(entry.path)}
            for path in made:
                os.lchown(self._tree + path, *owner)
        for entry in reversed(entries):  # a directory may lose its permissions
            path = self._tree + entry.path
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
            if not stat.S_ISLNK(entry.mode):
                os.chmod(path, entry.mode & _PERMISSIONS)

    def delete(self) -> None:
        """By the tools that know how to cope with whatever a job has left, at any depth."""
        remove = ["rm", "-rf", "--"]
        self._is_deleted = True
        with self._making:
            if self._run(remove) and os.geteuid():
                self._run(["chmod", "-R", "u+rwx", "--"])
                self._run(remove)

    def _while_wanted(self, entries: Sequence[ManifestEntry]) -> Iterator[ManifestEntry]:
        return takewhile(lambda _: not self._is_deleted, entries)

    def _make(self, entry: ManifestEntry) -> None:
        path = self._tree
        for name in entry.path.split(b"/")[1 : None if stat.S_ISDIR(entry.mode) else -1]:
            if not os.path.lexists(path := path + b"/" + name):
                os.mkdir(path)
        if stat.S_ISREG(entry.mode):
            os.close(os.open(self._tree + entry.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))

    def _run(self, command: list[str]) -> int:
        return subprocess.run([*command, self.directory], capture_output=True).returncode


def _with_parents(path: bytes) -> list[bytes]:
    paths = []
    while path:
        paths.append(path)
        path = path.rpartition(b"/")[0]
    return paths

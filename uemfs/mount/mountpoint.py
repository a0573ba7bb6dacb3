"""Checks that a directory can be mounted on, and clears what a killed mount left there."""

import errno
import os
import re
import stat
import subprocess
from typing import NamedTuple

SUBTYPE = "uemfs"

_DEVICE = "/dev/fuse"
_DEAD = (errno.ENOTCONN, errno.ECONNABORTED)


class MountEntry(NamedTuple):
    device: bytes
    kind: bytes


def check_device() -> None:
    try:
        os.close(os.open(_DEVICE, os.O_RDWR))
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot open {_DEVICE} ({error.strerror}); load the fuse module, or give this user"
            " or container the device. `uem ls`, `cat` and `write` need no mount",
        ) from None


def prepare(directory: str) -> str:
    """The directory's real path, with nothing of ours mounted on it."""
    path = os.path.realpath(directory)
    while (top := top_mount(path)) and top.kind == f"fuse.{SUBTYPE}".encode():
        if not _is_dead(path):
            raise OSError(
                errno.EBUSY, f"a tree is mounted on {path} already; stop that `uem mount` first"
            )
        _detach(path)
    try:
        mode = os.stat(directory).st_mode
    except FileNotFoundError:
        raise OSError(errno.ENOENT, f"there is no directory {directory}; make it first") from None
    except OSError as error:
        raise OSError(error.errno, f"cannot mount on {directory}: {error.strerror}") from None
    if not stat.S_ISDIR(mode):
        raise OSError(errno.ENOTDIR, f"{directory} is not a directory; name one to mount on")
    return path


def top_mount(path: str) -> MountEntry | None:
    escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(path))
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [row for row in (line.split(b" ") for line in table) if row[4] == escaped]
    return MountEntry(rows[-1][2], rows[-1][rows[-1].index(b"-") + 1]) if rows else None


def _is_dead(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno in _DEAD
    return False


def _detach(path: str) -> None:
    command = ["fusermount3", "-u", "-z", "--", path]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise OSError(
            errno.EBUSY,
            f"a dead mount is left on {path}, and fusermount3 could not remove it;"
            " use `umount -l` as root",
        ) from None

"""What /proc says of a process that is waiting for the mount. A thread's id will do.

Nothing here follows a path into the mount, so it cannot wait for the call that it serves.
"""

import os
import signal
from typing import NamedTuple

from uemfs.client.caller import caller_command, context_of, is_within

_DELETED = " (deleted)"


class Signals(NamedTuple):
    pending: frozenset[int]
    caught: frozenset[int]


def signals(pid: int) -> Signals:
    """A process that cannot be seen is taken to be dying."""
    try:
        status = _status(pid)
    except OSError:
        return Signals(frozenset({signal.SIGKILL}), frozenset())
    own, shared, blocked, caught = (
        int(status[key], 16) for key in (b"SigPnd", b"ShdPnd", b"SigBlk", b"SigCgt")
    )
    return Signals(_numbers((own | shared) & ~blocked), _numbers(caught))


def introduction(pid: int, mountpoint: str) -> bytes:
    """The ctl line that gives a job this process's setting. Empty if it is gone or hidden."""
    try:
        status = _status(pid)
        umask = int(status[b"Umask"], 8)
        directory = _directory(pid, mountpoint)
        variables = os.fsdecode(_read(f"/proc/{pid}/environ")).split("\0")
        # Of two variables with one name, getenv finds the first.
        environment = dict(it.split("=", 1) for it in reversed(variables) if "=" in it)
        uid, gid = int(status[b"Uid"].split()[0]), int(status[b"Gid"].split()[1])
        environment |= context_of(pid, uid, gid, environment)
    except (OSError, KeyError):  # a zombie has no umask
        return b""
    return caller_command(directory, umask, environment)


def working_directory(pid: int, mountpoint: str) -> str:
    """Empty if it is inside the mount, or if the process is gone or hidden."""
    try:
        return _directory(pid, mountpoint)
    except OSError:
        return ""


def _directory(pid: int, mountpoint: str) -> str:
    link = f"/proc/{pid}/cwd"
    directory = os.readlink(link)
    if is_within(directory.removesuffix(_DELETED), [mountpoint]):
        return ""
    if directory.endswith(_DELETED) and os.stat(link).st_nlink == 0:
        return directory.removesuffix(_DELETED)  # the job must not run somewhere else unasked
    return directory


def _status(pid: int) -> dict[bytes, bytes]:
    lines = _read(f"/proc/{pid}/status").split(b"\n")
    return {key: value for key, _, value in (line.partition(b":") for line in lines)}


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _numbers(mask: int) -> frozenset[int]:
    return frozenset(bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1)

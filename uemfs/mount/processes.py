"""What /proc says of a process that is waiting for the mount. A thread's id will do.

Nothing here follows a path into the mount, so it cannot wait for the call that it serves.
"""

import os
from pathlib import Path

from uemfs.client.caller import caller_command, context_of, is_within
from uemfs.fuse.interrupts import process_status

_DELETED = " (deleted)"


def caller_line(pid: int, mountpoint: str) -> bytes:
    """The `caller` command with its directory, umask and environment. Empty if gone or hidden."""
    try:
        status = process_status(pid)
        umask = int(status[b"Umask"], 8)
        directory = _directory(pid, mountpoint)
        variables = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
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

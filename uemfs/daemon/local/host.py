"""Which host a local cluster runs on, where several share its directory."""

import errno
import fcntl
import socket
from contextlib import suppress
from pathlib import Path

from uemfs.model.tags import escape
from uemfs.store.boot import boot_id

_FILE = ".host"


def claim(directory: Path) -> None:
    (directory / _FILE).write_text(f"{socket.gethostname()}\n{boot_id()}\n")


def disclaim(directory: Path) -> None:
    (directory / _FILE).unlink(missing_ok=True)


def require_here(directory: Path) -> None:
    """For when none of its daemons is to be seen here. Raises EBUSY if it is up elsewhere."""
    host = boot = ""
    with suppress(FileNotFoundError, ValueError):
        host, boot = (directory / _FILE).read_text(errors="replace").split()
    is_ours = host in ("", socket.gethostname())
    where = "another host, or in another container" if is_ours else escape(host)
    remedy = f"use it there, or stop it there with `uem down --dir {directory}`"
    if any(map(_is_locked, directory.glob("*/state/lock"))):
        raise OSError(errno.EBUSY, f"the cluster in {directory} is up on {where}; {remedy}")
    # Not every shared file system has locks that reach other hosts, and jobs outlive daemons.
    if not is_ours and boot != boot_id():
        raise OSError(
            errno.EBUSY,
            f"the cluster in {directory} was left up on {where}; {remedy}."
            f" If that host is gone, delete {directory / _FILE}",
        )


def _is_locked(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

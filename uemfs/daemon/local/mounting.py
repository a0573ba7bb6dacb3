"""The local cluster's mount point."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from uemfs.daemon.local.directory import make_directory


def is_mounted(point: Path) -> bool:
    """Asks the kernel's table, since a mount whose server is gone may hang a stat."""
    mounts = psutil.disk_partitions(all=True)
    return any(m.mountpoint == str(point) and m.fstype.startswith("fuse") for m in mounts)


def is_dead(point: Path) -> bool:
    try:
        os.stat(point)
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def prepare(point: Path) -> None:
    if is_mounted(point):
        raise OSError(errno.EBUSY, f"something is mounted on {point}; choose another --mount")
    make_directory(point)
    if os.listdir(point):
        raise OSError(
            errno.ENOTEMPTY, f"a mount would hide the files in {point}; choose another --mount"
        )


def detach(point: Path) -> None:
    """Remove a mount that its process has left behind, even if a shell stands in it."""
    if is_mounted(point):
        helper = shutil.which("fusermount3") or shutil.which("fusermount")
        command = [helper, "-u", "-z"] if helper else ["umount", "-l"]
        said = subprocess.run([*command, point], capture_output=True, text=True, errors="replace")
        if is_mounted(point):
            raise OSError(errno.EBUSY, f"cannot unmount {point}: {said.stderr.strip()}")

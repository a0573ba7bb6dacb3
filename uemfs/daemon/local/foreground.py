"""Clearing up after a daemon or cluster that runs in the foreground."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uemfs.daemon.local.processes import UEM


@contextmanager
def guarded(*arguments: str | Path) -> Iterator[None]:
    """Have that `uem` command clear up if this process is killed outright."""
    script = 'trap "" TERM; read -r released || { trap - TERM; exec "$@"; }'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "sh", *UEM, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    ) as guard:
        try:
            yield
        finally:
            guard.communicate(b"\n")

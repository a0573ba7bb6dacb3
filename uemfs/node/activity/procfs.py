"""What /proc says of a process or a thread.

Never on the loop: a process in `exec` keeps its `stat` locked while it closes its files, and
those may be on a mount that waits for this daemon.
"""

import os
from typing import NamedTuple

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_READ_BYTES = 2048


class ProcStat(NamedTuple):
    name: str
    state: bytes
    parent: int
    own_s: float  # CPU time
    reaped_s: float  # that of the children which it has waited for
    threads: int
    rss: int
    cpu: int  # where it last ran


def stat(directory: str) -> ProcStat | None:
    """None if it has gone."""
    head, _, tail = _read(f"{directory}/stat").rpartition(b") ")
    if not head:
        return None
    words = tail.split(b" ", 37)
    return ProcStat(
        head.partition(b"(")[2].decode(errors="replace"),
        words[0],
        int(words[1]),
        (int(words[11]) + int(words[12])) * _TICK_S,
        (int(words[13]) + int(words[14])) * _TICK_S,
        int(words[17]),
        int(words[21]) * _PAGE_BYTES,
        int(words[36]),
    )


def waited_s(directory: str) -> float:
    """How long a thread has been ready to run with no CPU to run on; 0 if the kernel won't say."""
    words = _read(f"{directory}/schedstat").split()
    return int(words[1]) / 1e9 if words else 0.0


def threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, _READ_BYTES)
    except OSError:
        return b""
    finally:
        os.close(descriptor)

"""For a program that runs as a job: reporting its progress, and asking how many CPUs it has.

A report must never end a long computation. So it does nothing outside a job, and is dropped
if the server is away; only one that is malformed raises.
"""

import errno
import os
import time

from uemfs.client.session import Session
from uemfs.client.text import command

_MALFORMED = (errno.EINVAL, errno.E2BIG)
_BACKOFF_FACTOR = 30  # a server that is away takes seconds to fail, which must not add up

_sessions: dict[int, Session] = {}  # by process id, since a forked child needs its own
_paused_until = 0.0


def progress(done: float, total: float = 1) -> None:
    """Report that so much of the job is done: `progress(0.25)` or `progress(step, steps)`."""
    if not 0 <= done < 2 * total:  # a last step may overshoot
        raise ValueError(f"progress must be from 0 to {total!r}, and {done!r} is not")
    _report(command("progress", repr(min(abs(float(done / total)), 1))))


def figure(**figures: object) -> None:
    """Report figures of the program's own, such as `figure(steps_per_s=41.5)`. None removes one."""
    if figures:
        _report(command("figure", *(f"{key}={_text(it)}" for key, it in figures.items())))


def share() -> int:
    """How many CPUs this process may run on now. For a malleable job that changes."""
    return len(os.sched_getaffinity(os.getpid()))


def _text(value: object) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _report(line: bytes) -> None:
    global _paused_until
    job, address, pid = os.environ.get("UEM_JOB"), os.environ.get("UEM_ADDR"), os.getpid()
    if not job or not address or (began := time.monotonic()) < _paused_until:
        return
    try:
        if pid not in _sessions:
            _sessions[pid] = Session(address, patience_s=0)
        _sessions[pid].write_file(f"proc/{job}/ctl", line)
    except OSError as error:
        if error.errno in _MALFORMED:
            raise ValueError(error.strerror) from None
        _paused_until = began + _BACKOFF_FACTOR * (time.monotonic() - began)

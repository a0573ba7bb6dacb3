"""Waiting for daemons that are slow because they have many jobs to load or to save."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from uemfs.daemon.local.processes import wait_until

LONGEST_S = 600
BUSY_SHARE = 0.05  # of a CPU


def wait_while_busy(
    condition: Callable[[], object], timeout_s: float, daemons: list[psutil.Process]
) -> bool:
    """As `wait_until`, but the time begins again for as long as one of them is at work."""
    deadline = time.monotonic() + LONGEST_S
    while True:
        before = _cpu_s(daemons)
        if wait_until(condition, timeout_s):
            return True
        most_s = max((it - before.get(pid, it) for pid, it in _cpu_s(daemons).items()), default=0)
        if most_s < BUSY_SHARE * timeout_s or time.monotonic() > deadline:
            return False


def _cpu_s(daemons: Iterable[psutil.Process]) -> dict[int, float]:
    used = {}
    for daemon in daemons:
        with suppress(psutil.Error):
            used[daemon.pid] = sum(daemon.cpu_times()[:2])
    return used

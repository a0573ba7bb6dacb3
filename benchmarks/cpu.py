"""The CPU time of other processes, by the scheduler's clock, which is finer than ticks."""

import ctypes
import os
import platform
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
# A struct perf_event_attr of 64 bytes: the software event task-clock, with the flag `inherit`.
_TASK_CLOCK = struct.pack("=IIQ24xQ16x", 1, 64, 1, 2)


def own_seconds(process: psutil.Process) -> float:
    """Of its living threads."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def cpu_seconds(daemon: psutil.Process) -> float:
    """With its living descendants."""
    return sum(map(own_seconds, (daemon, *daemon.children(recursive=True))))


@contextmanager
def counting(processes: Iterable[psutil.Process]) -> Iterator[Callable[[], float]]:
    """A clock for those processes and all that they start from now on, whoever reaps them."""
    syscall, number = (
        ctypes.CDLL(None, use_errno=True).syscall,
        _PERF_EVENT_OPEN[platform.machine()],
    )
    with ExitStack() as stack:
        counters = []
        for thread in (thread for process in processes for thread in process.threads()):
            if (counter := syscall(number, _TASK_CLOCK, thread.id, -1, -1, 0)) < 0:
                raise OSError(ctypes.get_errno(), "perf_event_open failed")
            stack.callback(os.close, counter)
            counters.append(counter)
        yield lambda: sum(struct.unpack("Q", os.read(it, 8))[0] for it in counters) / 1e9

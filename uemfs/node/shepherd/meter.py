"""Measuring a member. The kernel keeps these counts anyway, so they are only read, at its end."""

import os
import resource
import time

# run, user and kernel seconds, system calls and context switches, as in model.usage.Usage
Usage = tuple[float, float, float, int, int]

UNMEASURED: Usage = 0.0, 0.0, 0.0, 0, 0

_READ_BYTES = 512


class Meter:
    def __init__(self) -> None:
        """Made before the shepherd becomes the job's user, who could not open these."""
        self.earlier_s = 0.0  # the CPU time of the shepherd's earlier members
        self.max_rss = 0
        self._began = self._user_s = self._kernel_s = 0.0
        self._switches = self._earlier_calls = 0
        try:
            self._files = [os.open(f"/proc/{it}/io", os.O_RDONLY) for it in ("self", "thread-self")]
        except OSError:  # a kernel without CONFIG_TASK_IO_ACCOUNTING
            self._files = []

    @property
    def cpu_s(self) -> float:
        return self._user_s + self._kernel_s

    def start(self) -> None:
        self.earlier_s += self.cpu_s
        self._began, self._user_s, self._kernel_s = time.monotonic(), 0.0, 0.0
        self.max_rss = self._switches = 0

    def add(self, child: resource.struct_rusage) -> None:
        """For each child as it is reaped. Its figures include those that it has reaped."""
        self._user_s += child.ru_utime
        self._kernel_s += child.ru_stime
        self._switches += child.ru_nvcsw + child.ru_nivcsw
        self.max_rss = max(self.max_rss, child.ru_maxrss * 1024)

    def read(self) -> Usage:
        """Once for each member."""
        before, self._earlier_calls = self._earlier_calls, self._syscalls()
        run_s, calls = time.monotonic() - self._began, max(self._earlier_calls - before, 0)
        return run_s, self._user_s, self._kernel_s, calls, self._switches

    def _syscalls(self) -> int:
        """A process's count includes the children that it has reaped; a thread's does not."""
        try:
            everyone, own = [_count(os.pread(it, _READ_BYTES, 0).split()) for it in self._files]
        except (OSError, ValueError):
            return 0
        return max(everyone - own, 0)


def _count(words: list[bytes]) -> int:
    return int(words[words.index(b"syscr:") + 1]) + int(words[words.index(b"syscw:") + 1])

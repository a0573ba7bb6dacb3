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
        self._began = 0.0
        try:
            self._files = [os.open(f"/proc/{it}/io", os.O_RDONLY) for it in ("self", "thread-self")]
        except OSError:  # a kernel without CONFIG_TASK_IO_ACCOUNTING
            self._files = []

    def start(self) -> None:
        self._began = time.monotonic()

    def read(self, children: resource.struct_rusage) -> Usage:
        run_s, switches = time.monotonic() - self._began, children.ru_nvcsw + children.ru_nivcsw
        return run_s, children.ru_utime, children.ru_stime, self._syscalls(), switches

    def _syscalls(self) -> int:
        """A process's count includes the children that it has reaped; a thread's does not."""
        try:
            everyone, own = (_count(os.read(file, _READ_BYTES).split()) for file in self._files)
        except (OSError, ValueError):
            return 0
        return max(everyone - own, 0)


def _count(words: list[bytes]) -> int:
    return sum(int(words[words.index(name) + 1]) for name in (b"syscr:", b"syscw:"))

"""The daemons that this process has started for a local cluster."""

import errno
import os
from collections.abc import Callable

import psutil

from uemfs.daemon.local import processes
from uemfs.daemon.local.directory import ClusterDirectory
from uemfs.daemon.local.processes import Child, wait_until

START_S = 60  # for each step of a start, on a machine that may be busy

_LOG_LINES = 8
_STARTS_PER_CPU = 4  # more at once would starve the heartbeats of those that are up


class Children:
    def __init__(self, directory: ClusterDirectory) -> None:
        self._directory = directory
        self._children: dict[str, Child] = {}
        self._starting: set[str] = set()

    def launch(self, kind: str, name: str, check: Callable[[], None] = lambda: None) -> None:
        """Waits while too many are starting, unless `check` raises."""

        def has_room() -> bool:
            check()
            return sum(map(self._is_starting, self._children)) < room

        room = _STARTS_PER_CPU * len(os.sched_getaffinity(0))
        wait_until(has_room, START_S)
        arguments = [kind, "--config", str(self._directory.config(name))]
        self._children[name] = Child(arguments, self._directory.log(name))
        self._starting.add(name)

    def are_starting(self) -> bool:
        return any(map(self._is_starting, self._children))

    def check_alive(self) -> None:
        for name, child in self._children.items():
            if child.died():
                lines = "".join(f"\n  {line}" for line in child.last_lines(_LOG_LINES))
                raise OSError(errno.EIO, f"{name} did not start; its log ends:{lines}")

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(it.process.pid) for it in self._children.values() if not it.died()]

    def reap(self) -> None:
        for child in self._children.values():
            child.died()

    def _is_starting(self, name: str) -> bool:
        if name in self._starting and (
            self._children[name].died() or processes.answers(self._directory.socket(name))
        ):
            self._starting.remove(name)
        return name in self._starting

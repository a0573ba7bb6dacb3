"""Moving all the threads of running members to other CPUs. It blocks."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from uemfs.node.activity import procfs
from uemfs.node.activity.owners import ProcessOwners
from uemfs.node.shepherd.system import read_file, write_file

_ROUNDS = 4  # a thread that is born meanwhile may have the old CPUs
_CAP_SYS_NICE = 23
_NICEST = 19


class Move(NamedTuple):
    mark: int
    cpuset: str  # the file that confines it, if one does
    cpus: tuple[int, ...]
    gives_way: bool | None  # None: leave its priority alone


class Pinner:
    def __init__(self) -> None:
        self._owners = ProcessOwners()
        capabilities = read_file("/proc/self/status").split(b"CapEff:")[1].split()[0]
        self.is_privileged = bool(int(capabilities, 16) >> _CAP_SYS_NICE & 1)

    def move(self, moves: Sequence[Move]) -> set[int]:
        """Returns the marks of those that were found. What the kernel refuses stays as it was."""
        for move in moves:
            if move.cpuset:
                with suppress(OSError):
                    write_file(move.cpuset, ",".join(map(str, move.cpus)))
        by_mark, found = {move.mark: move for move in moves}, set[int]()
        for _ in range(_ROUNDS):
            trees = self._owners.take(by_mark.keys() - {0})
            found |= {mark for mark, tree in trees.items() if tree[1:]}
            pairs = [(pid, by_mark[mark]) for mark, it in trees.items() for pid in it[1:]]
            if not sum(self._move_process(pid, move) for pid, move in pairs):
                break
        return found

    def _move_process(self, pid: int, move: Move) -> int:
        """Returns how many threads had to be moved."""
        moved, cpus = 0, set(move.cpus)
        for tid in procfs.threads(pid):
            with suppress(OSError):
                if os.sched_getaffinity(tid) != cpus:
                    os.sched_setaffinity(tid, cpus)
                    moved += 1
                if move.gives_way is not None and self.is_privileged:  # else there is no way back
                    _set_policy(tid, move.gives_way)
        if move.gives_way is not None:
            with suppress(OSError):  # with autogroups, only this counts between two sessions
                write_file(f"/proc/{pid}/autogroup", str(_NICEST * move.gives_way))
        return moved


def _set_policy(tid: int, gives_way: bool) -> None:
    was, now = (os.SCHED_OTHER, os.SCHED_IDLE) if gives_way else (os.SCHED_IDLE, os.SCHED_OTHER)
    if os.sched_getscheduler(tid) == was:
        os.sched_setscheduler(tid, now, os.sched_param(0))

"""Ends the processes of a member whose shepherd could not."""

import os
import signal
import time
from contextlib import suppress

from uemfs.node.shepherd.process_tree import in_cgroup, living, parent_if_living
from uemfs.node.shepherd.system import mark_of

_EXIT_WAIT_S = 1.0
_LOOK_AGAIN_S = 0.002
_ROUNDS = 30  # a process stuck in the kernel has been sent KILL, and will never run again


def kill_leftovers(mark: int, cgroups: list[str]) -> None:
    """Block until they are gone.

    They are known by their cgroup or their mark, both drawn at random, and never by a stored
    process id, which after a while or a reboot may be another's.
    """
    for _ in range(_ROUNDS):
        found = {pid for directory in cgroups for pid in in_cgroup(directory)}
        found.update(pid for pid in living() if mark and mark_of(pid) == mark)
        killed = []
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
        if not killed:
            return
        _await_exit(killed[-1])


def _await_exit(pid: int) -> None:
    """By looking, since it is no child of ours, and Linux before 5.3 has no pidfd."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while parent_if_living(pid) is not None and time.monotonic() < deadline:
        time.sleep(_LOOK_AGAIN_S)

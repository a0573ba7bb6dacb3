"""Watches the calls whose callers have been signalled.

The kernel reports the first signal that reaches a blocked caller, whatever it is, and never a
second. So from then on the caller's pending signals are polled until the call ends.
"""

import errno
import signal
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from uemfs.fuse import kernel
from uemfs.fuse.calls import FuseCall

_POLL_S = 0.05


class Interrupts:
    def __init__(self, device: int, is_interrupted: Callable[[FuseCall], bool]) -> None:
        self._device, self._is_interrupted = device, is_interrupted
        self._signalled: set[FuseCall] = set()
        self._added = threading.Event()
        threading.Thread(target=self._watch, name="interrupts", daemon=True).start()

    def add(self, call: FuseCall) -> None:
        self._signalled.add(call)
        self._added.set()

    def _watch(self) -> None:
        due = 0.0
        seen: set[FuseCall] = set()
        while True:
            self._added.wait(_POLL_S if self._signalled else None)
            self._added.clear()
            if time.monotonic() >= due:
                due, seen = time.monotonic() + _POLL_S, set()
            for call in self._signalled.copy() - seen:
                seen.add(call)
                if call.done:
                    self._signalled.discard(call)
                elif self._is_interrupted(call):
                    kernel.refuse(self._device, call.unique, errno.EINTR)
                    self._signalled.discard(call)


class SignalSets(NamedTuple):
    pending: frozenset[int]
    caught: frozenset[int]


def signals_of(pid: int) -> SignalSets:
    """A process that cannot be seen is taken to be dying."""
    try:
        status = process_status(pid)
    except OSError:
        return SignalSets(frozenset({signal.SIGKILL}), frozenset())
    own, shared, blocked, caught = (
        int(status[key], 16) for key in (b"SigPnd", b"ShdPnd", b"SigBlk", b"SigCgt")
    )
    return SignalSets(_numbers((own | shared) & ~blocked), _numbers(caught))


def process_status(pid: int) -> dict[bytes, bytes]:
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        lines = file.read().split(b"\n")
    return {key: value for key, _, value in (line.partition(b":") for line in lines)}


def _numbers(mask: int) -> frozenset[int]:
    return frozenset(bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1)

"""Watches the calls whose callers have been signalled.

The kernel reports the first signal that reaches a blocked caller, whatever it is, and never a
second. So from then on the caller's pending signals are polled until the call ends.
"""

import errno
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from uemfs.fuse import kernel
from uemfs.fuse.calls import FuseCall

_POLL_S = 0.05
_POLL_S_PER_CALL = 0.002  # so that any number of stopped callers take about 1% of a CPU
_SIGNAL_MASKS = re.compile(rb"^(?:SigPnd|ShdPnd|SigBlk|SigCgt):\s*(\w+)", re.MULTILINE)


class Interrupts:
    def __init__(self, device: int, is_interrupted: Callable[[FuseCall], bool]) -> None:
        self._device, self._is_interrupted = device, is_interrupted
        self._added = SimpleQueue[FuseCall]()
        threading.Thread(target=self._watch, name="interrupts", daemon=True).start()

    def add(self, call: FuseCall) -> None:
        self._added.put(call)

    def _watch(self) -> None:
        watched: list[FuseCall] = []
        due = 0.0
        while True:
            with suppress(Empty):
                call = self._added.get(timeout=max(due - time.monotonic(), 0) if watched else None)
                watched += filter(self._goes_on, [call])
            if time.monotonic() >= due:
                watched = list(filter(self._goes_on, watched))
                due = time.monotonic() + max(_POLL_S, _POLL_S_PER_CALL * len(watched))

    def _goes_on(self, call: FuseCall) -> bool:
        if call.done:
            return False
        if is_interrupted := self._is_interrupted(call):
            kernel.refuse(self._device, call.unique, errno.EINTR)
        return not is_interrupted


class SignalSets(NamedTuple):
    pending: frozenset[int]
    caught: frozenset[int]


def signals_of(pid: int) -> SignalSets:
    """A process that cannot be seen is taken to be dying."""
    try:
        status = _status(pid)
    except OSError:
        return SignalSets(frozenset({signal.SIGKILL}), frozenset())
    own, shared, blocked, caught = (int(it, 16) for it in _SIGNAL_MASKS.findall(status))
    return SignalSets(_numbers((own | shared) & ~blocked), _numbers(caught))


def process_status(pid: int) -> dict[bytes, bytes]:
    lines = _status(pid).split(b"\n")
    return {key: value for key, _, value in (line.partition(b":") for line in lines)}


def _status(pid: int) -> bytes:
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        return file.read()


def _numbers(mask: int) -> frozenset[int]:
    return frozenset(bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1)

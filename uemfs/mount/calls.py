"""Requests in flight, and which signals end them.

The kernel reports the first signal that reaches a blocked caller, whatever it is, and never a
second. So from then on the caller's pending signals are watched until the call ends.
"""

import errno
import threading
import time
from collections.abc import Callable
from signal import Signals

from uemfs.mount import processes
from uemfs.mount.kernel import Op

_WATCH_S = 0.05
_CANCEL_GRACE_S = 0.12  # for the server to confirm that a cancelled call has left nothing behind

_TERMINAL_STOPS = frozenset({Signals.SIGTSTP, Signals.SIGTTIN, Signals.SIGTTOU})
_HARMLESS = _TERMINAL_STOPS | {
    Signals.SIGSTOP,
    Signals.SIGCONT,
    Signals.SIGCHLD,
    Signals.SIGWINCH,
    Signals.SIGURG,
}
_URGENT = frozenset({Signals.SIGINT, Signals.SIGTERM, Signals.SIGHUP, Signals.SIGQUIT})


class FuseCall:
    __slots__ = ("began", "cancelled_at", "done", "opcode", "pid", "uid", "unique")

    def __init__(self, opcode: int, unique: int, uid: int, pid: int) -> None:
        self.opcode, self.unique, self.uid, self.pid = opcode, unique, uid, pid
        self.began = time.monotonic()
        self.cancelled_at: float | None = None
        self.done = False

    def cancelled(self) -> bool:
        return self.cancelled_at is not None


class _Serving(threading.local):
    call: FuseCall
    request: bytes


serving = _Serving()  # `serving.call` is the request that this thread is working on


class Interrupts:
    """Cancels the calls of signalled processes, and answers for any that are slow to stop."""

    def __init__(self, refuse: Callable[[FuseCall, int], None]) -> None:
        self._refuse = refuse
        self._signalled: set[FuseCall] = set()
        self._news = threading.Event()
        threading.Thread(target=self._watch, name="interrupts", daemon=True).start()

    def add(self, call: FuseCall) -> None:
        self._signalled.add(call)
        self._news.set()

    def _watch(self) -> None:
        due = 0.0
        seen: set[FuseCall] = set()
        while True:
            self._news.wait(_WATCH_S if self._signalled else None)
            self._news.clear()
            if time.monotonic() >= due:
                due, seen = time.monotonic() + _WATCH_S, set()
            for call in self._signalled.copy() - seen:
                seen.add(call)
                if call.done or self._settle(call):
                    self._signalled.discard(call)

    def _settle(self, call: FuseCall) -> bool:
        """Whether the call has now been answered."""
        pending, caught = processes.signals(call.pid)
        ending = pending - _HARMLESS
        # Ctrl-Z takes effect only once the call returns. Programs repeat a read that it cuts
        # short, but few repeat an open, and that would lose its place in the queue.
        if not ending and not (call.opcode == Op.READ and pending & _TERMINAL_STOPS):
            return False
        leaving = ending - caught or ending & _URGENT
        now = time.monotonic()
        if not leaving and now < call.began + _WATCH_S:  # a call that does not block never fails
            return False
        call.cancelled_at = call.cancelled_at or now
        if call.opcode != Op.READ:
            # A program that lives on must hear what really happened, or it may do a thing twice.
            grace_s = _CANCEL_GRACE_S if call.opcode in (Op.OPEN, Op.WRITE) else 0
            if not leaving or now < call.cancelled_at + grace_s:
                return False
        self._refuse(call, errno.EINTR)
        return True

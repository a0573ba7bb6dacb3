"""Passes the kernel's requests to libfuse, and decides which signals end a blocked one.

libfuse's own loop has all its threads read at once, so an open can overtake the release of a file
that was closed before it. Here a request first waits for the closes that came before it.
"""

import errno
import threading
import time
from collections.abc import Callable
from functools import partial
from signal import Signals

from uemfs.fuse import kernel
from uemfs.fuse.calls import FuseCall, serving
from uemfs.fuse.interrupts import signals_of
from uemfs.fuse.kernel import Op
from uemfs.fuse.loop import Work

MAX_BLOCKED_CALLS = 4096
# Nothing says beforehand whether a call will block. So past the limit, calls take turns at some
# spare threads, and are refused once they have taken too long.
_SPARE_CALLS = 512
_SPARE_CALL_S = 2.0

# How long after its start a slow close may hold up later calls, which are mostly unrelated.
_CLOSE_TIMEOUT_S: dict[int, float] = {Op.OPEN: 10, Op.LOOKUP: 1, Op.OPENDIR: 1, Op.WRITE: 1}
_MAY_BLOCK = frozenset({Op.OPEN, Op.READ, Op.WRITE})
# Refused here, since libfuse would first wait for every blocked call on the same path.
_CHANGES_NAMES = frozenset(
    {Op.SYMLINK, Op.MKNOD, Op.MKDIR, Op.UNLINK, Op.RMDIR, Op.RENAME, Op.LINK, Op.RENAME2}
)

_FORGETS_AT_ONCE = 64  # each open of a file brings two, which are not worth a thread each

_BLOCKED_AFTER_S = 0.1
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

_Closes = dict[FuseCall, threading.Event]  # each is set when its close has finished


class TreeHandler:
    transfer_bytes = kernel.MAX_TRANSFER_BYTES
    max_serving: float = MAX_BLOCKED_CALLS + _SPARE_CALLS

    def __init__(self, process: Callable[[bytes], None]) -> None:
        self._process = process
        self._closes: _Closes = {}
        self._forgets: list[bytes] = []
        self._may_block: dict[FuseCall, None] = {}  # in the order of their arrival

    def admit(self, call: FuseCall) -> Work | None:
        if call.opcode == Op.INIT:  # libfuse takes no other request before it
            self._process(call.request)
            return None
        if call.opcode == Op.FORGET:
            return self._put_off(call.request)
        if call.opcode in _CHANGES_NAMES:
            raise OSError(errno.EPERM, "names in the tree cannot be made, changed or removed")
        earlier = self._closes.copy()
        if call.opcode == Op.RELEASE and kernel.releases_a_writer(call.request):
            self._closes[call] = threading.Event()
        if call.opcode in _MAY_BLOCK:
            self._may_block[call] = None
        is_spare = call.opcode in _MAY_BLOCK and len(self._may_block) > MAX_BLOCKED_CALLS
        return partial(self._serve_briefly if is_spare else self._serve, call, earlier)

    def is_interrupted(self, call: FuseCall) -> bool:
        """A signal first cancels the call, and it fails here only if it is slow to stop."""
        pending, caught = signals_of(call.pid)
        ending = pending - _HARMLESS
        # Ctrl-Z takes effect only once the call returns. Programs repeat a read that it cuts
        # short, but few repeat an open, and that would lose its place in the queue.
        if not ending and not (call.opcode == Op.READ and pending & _TERMINAL_STOPS):
            return False
        is_exiting = bool(ending - caught or ending & _URGENT)
        if not is_exiting and time.monotonic() < call.began + _BLOCKED_AFTER_S:
            return False  # a call that does not block never fails
        cancelled_at = call.cancel()
        if call.opcode == Op.READ:
            return True
        # A program that lives on must hear what really happened, or it may do a thing twice.
        grace_s = _CANCEL_GRACE_S if call.opcode in (Op.OPEN, Op.WRITE) else 0
        return is_exiting and time.monotonic() >= cancelled_at + grace_s

    def await_closes(self, timeout_s: float) -> None:
        _await(self._closes.copy(), timeout_s)

    def _put_off(self, forget: bytes) -> Work | None:
        self._forgets.append(forget)
        if len(self._forgets) < _FORGETS_AT_ONCE:
            return None
        forgets, self._forgets = self._forgets, []
        return partial(self._process_all, forgets)

    def _process_all(self, requests: list[bytes]) -> None:
        for request in requests:
            self._process(request)

    def _serve(self, call: FuseCall, earlier: _Closes) -> None:
        try:
            if earlier:
                _await(earlier, _CLOSE_TIMEOUT_S.get(call.opcode, 0))
            serving.call = call
            self._process(call.request)
        finally:
            self._may_block.pop(call, None)
            if finished := self._closes.pop(call, None):
                finished.set()

    def _serve_briefly(self, call: FuseCall, earlier: _Closes) -> None:
        def refuse() -> None:
            if call in list(self._may_block)[:MAX_BLOCKED_CALLS]:
                return  # calls ahead of it have ended, so it is within the limit now
            call.refusal = OSError(errno.EDQUOT, "too many calls are blocked")
            call.cancel()

        timer = threading.Timer(_SPARE_CALL_S, refuse)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # out of threads
            refuse()
        try:
            self._serve(call, earlier)
        finally:
            timer.cancel()


def _await(closes: _Closes, timeout_s: float) -> None:
    for call, finished in closes.items():
        finished.wait(call.began + timeout_s - time.monotonic())

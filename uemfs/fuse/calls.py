"""A request of the kernel's that is in flight."""

import threading
import time

from uemfs.fuse import kernel


class FuseCall:
    __slots__ = ("began", "cancelled_at", "done", "opcode", "pid", "request", "uid", "unique")

    def __init__(self, request: bytes) -> None:
        self.request = request
        self.opcode, self.unique, self.uid, self.pid = kernel.header(request)
        self.began = time.monotonic()
        self.cancelled_at: float | None = None
        self.done = False

    def cancel(self) -> float:
        """Ask the thread that serves it to give up. Returns when that was first asked."""
        self.cancelled_at = self.cancelled_at or time.monotonic()
        return self.cancelled_at

    def cancelled(self) -> bool:
        return self.cancelled_at is not None


class _Serving(threading.local):
    call: FuseCall


serving = _Serving()  # for libfuse's callbacks: `serving.call` is the call that this thread serves

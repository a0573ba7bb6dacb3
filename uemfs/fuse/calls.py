"""A request of the kernel's that is in flight."""

import threading
import time
from collections.abc import Callable

from uemfs.fuse import kernel


class FuseCall:
    on_cancel: Callable[[], None] | None = None
    cancelled_at: float | None = None
    refusal: OSError | None = None  # why it was cancelled, if not for a signal
    done = False

    def __init__(self, request: bytes) -> None:
        self.request = request
        self.opcode, self.unique, self.uid, self.pid = kernel.header(request)
        self.began = time.monotonic()

    def cancel(self) -> float:
        """Ask the thread that serves it to give up. Returns when that was first asked."""
        self.cancelled_at = self.cancelled_at or time.monotonic()
        if self.on_cancel:
            self.on_cancel()
        return self.cancelled_at

    def cancelled(self) -> bool:
        return self.cancelled_at is not None


class _Serving(threading.local):
    call: FuseCall


serving = _Serving()  # for libfuse's callbacks: `serving.call` is the call that this thread serves

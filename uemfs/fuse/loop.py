"""The request loop: reads the kernel's requests in order, and serves each on a thread.

The threads take turns at reading, and each serves the request that it read. So a request is not
handed from one thread to another, and the handler sees all of them in the kernel's order.
"""

import contextlib
import errno
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from uemfs.fuse import kernel
from uemfs.fuse.calls import FuseCall
from uemfs.fuse.interrupts import Interrupts
from uemfs.fuse.kernel import Op

Work = Callable[[], None]

_SPARE_THREADS = 4


class FuseHandler(Protocol):
    """What one file system does with requests."""

    transfer_bytes: int  # the largest read or write
    max_serving: float  # how many calls are served at once; the others wait in order

    def admit(self, call: FuseCall) -> Work | None:
        """The work that answers the call, which may block, or None if nothing is left to do.

        No other request is read meanwhile, so this must not block. OSError refuses the call.
        """

    def is_interrupted(self, call: FuseCall) -> bool:
        """Whether a call whose caller has been signalled is to fail with EINTR now."""


class FuseLoop:
    def __init__(self, device: int, handler: FuseHandler, on_unmount: Callable[[], None]) -> None:
        self._device, self._handler, self._on_unmount = device, handler, on_unmount
        self._buffer = memoryview(bytearray(kernel.MAX_REQUEST_BYTES))
        self._turn = threading.Lock()  # to read the next request
        self._counting = threading.Lock()  # guards the next three
        self._idle_threads = 1
        self._serving = 0
        self._backlog: deque[tuple[FuseCall, Work]] = deque()
        self._calls: dict[int, FuseCall] = {}  # in flight, by the kernel's number
        self._interrupts = Interrupts(device, handler.is_interrupted)
        self._stopped = False
        self._start_thread()

    def stop(self) -> None:
        """Fail the calls in flight and all later ones."""
        self._stopped = True
        for call in self._calls.copy().values():
            call.cancel()
            kernel.refuse(self._device, call.unique, errno.ENOTCONN)

    def _start_thread(self) -> None:
        threading.Thread(target=self._run, name="fuse", daemon=True).start()

    def _run(self) -> None:
        while True:
            with self._turn:
                try:
                    call, work = self._next()
                except OSError:
                    self._on_unmount()
                    return
                with self._counting:
                    if self._serving >= self._handler.max_serving:
                        self._backlog.append((call, work))
                        continue
                    self._serving += 1
                    self._leave_a_reader()
            if not self._serve(call, work):
                return

    def _leave_a_reader(self) -> None:
        self._idle_threads -= 1
        if not self._idle_threads:
            with contextlib.suppress(RuntimeError):  # out of threads: the next to finish will read
                self._start_thread()
                self._idle_threads += 1

    def _serve(self, call: FuseCall, work: Work) -> bool:
        """Serve the call and then the backlog. Returns whether this thread is still needed."""
        while True:
            try:
                work()
            finally:
                call.done = True
                self._calls.pop(call.unique, None)
            with self._counting:
                if not self._backlog:
                    self._serving -= 1
                    is_needed = self._idle_threads < _SPARE_THREADS
                    self._idle_threads += is_needed
                    return is_needed
                call, work = self._backlog.popleft()

    def _next(self) -> tuple[FuseCall, Work]:
        """The next call that needs a thread. Raises OSError once the file system is unmounted."""
        while True:
            call = FuseCall(kernel.receive(self._device, self._buffer))
            if call.opcode == Op.INTERRUPT:
                if target := self._calls.get(kernel.interrupted_request(call.request)):
                    self._interrupts.add(target)
            elif self._stopped:
                kernel.refuse(self._device, call.unique, errno.ENOTCONN)
            elif work := self._admit(call):
                self._calls[call.unique] = call
                return call, work

    def _admit(self, call: FuseCall) -> Work | None:
        if call.opcode == Op.INIT:  # the handler sees it too, but the kernel takes the first reply
            kernel.send(self._device, kernel.init_reply(call.request, self._handler.transfer_bytes))
        try:
            return self._handler.admit(call)
        except OSError as error:
            kernel.refuse(self._device, call.unique, error.errno or errno.EIO)
            return None

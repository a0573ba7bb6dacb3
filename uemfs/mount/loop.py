"""Takes the kernel's requests in order, and gives each to libfuse on a thread of its own.

libfuse's loop has all its threads read at once, so an open can overtake the release of a file
that was closed before it. Here one thread reads at a time, and notes what came first.
"""

import contextlib
import errno
import threading
import time
from collections.abc import Callable

from uemfs.mount import kernel
from uemfs.mount.calls import FuseCall, Interrupts, serving
from uemfs.mount.kernel import Op

MAX_BLOCKED_CALLS = 4096

_SPARE_THREADS = 4
# How long after its start a slow close may hold up later calls, which are mostly unrelated.
_CLOSE_PATIENCE_S: dict[int, float] = {Op.OPEN: 10, Op.LOOKUP: 1, Op.OPENDIR: 1, Op.WRITE: 1}
_MAY_BLOCK = frozenset({Op.OPEN, Op.READ, Op.WRITE})
# Refused here, since libfuse would first wait for every blocked call on the same path.
_RESHAPING = frozenset(
    {Op.SYMLINK, Op.MKNOD, Op.MKDIR, Op.UNLINK, Op.RMDIR, Op.RENAME, Op.LINK, Op.RENAME2}
)

_Closes = dict[threading.Event, float]  # set when finished: when it began


class Loop:
    def __init__(
        self, device: int, process: Callable[[bytes], None], on_unmount: Callable[[], None]
    ) -> None:
        self._device = device
        self._process = process
        self._on_unmount = on_unmount
        self._buffer = memoryview(bytearray(kernel.MAX_REQUEST_BYTES))
        self._turn = threading.Lock()  # to read the next request
        self._counting = threading.Lock()
        self._idle_threads = 0
        self._calls: dict[int, FuseCall] = {}
        self._closes: _Closes = {}
        self._interrupts = Interrupts(self._refuse)
        self._stopped = False
        self._add_thread()

    def stop(self, patience_s: float) -> None:
        """Fail the calls in flight and all later ones, and let the closes finish."""
        self._stopped = True
        for call in self._calls.copy().values():
            call.cancelled_at = time.monotonic()
            self._refuse(call, errno.ENOTCONN)
        _await(self._closes.copy(), patience_s)

    def _add_thread(self) -> None:
        threading.Thread(target=self._work, name="fuse", daemon=True).start()
        with self._counting:
            self._idle_threads += 1

    def _work(self) -> None:
        while True:
            with self._turn:
                try:
                    call, request = self._next()
                except OSError:
                    self._on_unmount()
                    return
                earlier = self._closes.copy()
                close = None
                if call.opcode == Op.RELEASE and kernel.releases_a_writer(request):
                    close = threading.Event()
                    self._closes[close] = time.monotonic()
                self._leave_a_reader()
            try:
                if earlier:
                    _await(earlier, _CLOSE_PATIENCE_S.get(call.opcode, 0))
                serving.call, serving.request = call, request
                self._process(request)
            finally:
                call.done = True
                self._calls.pop(call.unique, None)
                if close:
                    del self._closes[close]
                    close.set()
            with self._counting:
                if self._idle_threads >= _SPARE_THREADS:
                    return
                self._idle_threads += 1

    def _leave_a_reader(self) -> None:
        with self._counting:
            self._idle_threads -= 1
            if self._idle_threads > 0:
                return
        with contextlib.suppress(RuntimeError):  # out of threads: the next to finish will read
            self._add_thread()

    def _next(self) -> tuple[FuseCall, bytes]:
        """The next request that is for libfuse. Raises OSError once the tree is unmounted."""
        while True:
            request = kernel.receive(self._device, self._buffer)
            call = FuseCall(*kernel.header(request))
            if call.opcode == Op.INTERRUPT:
                if target := self._calls.get(kernel.interrupted_request(request)):
                    self._interrupts.add(target)
            elif call.opcode == Op.INIT:
                kernel.send(self._device, kernel.init_reply(request))
                self._process(request)  # the kernel ignores the second reply
            elif refusal := self._refusal(call):
                self._refuse(call, refusal)
            else:
                self._calls[call.unique] = call
                return call, request

    def _refusal(self, call: FuseCall) -> int:
        if self._stopped:
            return errno.ENOTCONN
        if call.opcode in _RESHAPING:
            return errno.EPERM
        if call.opcode in _MAY_BLOCK and len(self._calls) >= MAX_BLOCKED_CALLS:
            return errno.EDQUOT
        return 0

    def _refuse(self, call: FuseCall, number: int) -> None:
        """If the call is being served, libfuse finds its own reply refused, and undoes it."""
        kernel.send(self._device, kernel.error_reply(call.unique, number))


def _await(closes: _Closes, patience_s: float) -> None:
    for finished, began in closes.items():
        finished.wait(began + patience_s - time.monotonic())

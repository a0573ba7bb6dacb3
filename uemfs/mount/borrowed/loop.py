"""Takes the kernel's requests, and has a few threads answer them."""

import contextlib
import errno
import signal
import struct
import threading
import time
from queue import SimpleQueue

from uemfs.client.session import Session
from uemfs.export.wire import MAX_DATA_BYTES
from uemfs.mount import kernel, processes
from uemfs.mount.borrowed.operations import OPERATIONS, Operations
from uemfs.mount.borrowed.remote import Remote
from uemfs.mount.kernel import Op

LANES = 8

_WATCH_S = 0.1
_FORGET, _BATCH = struct.Struct("=Q"), struct.Struct("=QQ")
_BATCH_HEAD_BYTES = 8
_ERRNOS = errno.errorcode.keys() - {errno.ENOSYS}  # which would make the kernel ask no more


def serve(device: int, session: Session, loan: str) -> None:
    """Until it is unmounted."""
    loop = _Loop(device, Operations(Remote(session, loan)))
    buffer = memoryview(bytearray(kernel.MAX_REQUEST_BYTES))
    with contextlib.suppress(OSError):
        while True:
            loop.take(kernel.receive(device, buffer))


class _Loop:
    def __init__(self, device: int, operations: Operations) -> None:
        self._device, self._operations = device, operations
        self._waiting: SimpleQueue[bytes] = SimpleQueue()
        self._callers: dict[int, int] = {}  # of the requests that have no answer yet
        for _ in range(LANES):
            threading.Thread(target=self._work, daemon=True).start()

    def take(self, request: bytes) -> None:
        opcode, unique, _, pid = kernel.header(request)
        if opcode in OPERATIONS:
            self._callers[unique] = pid
            self._waiting.put(request)
        elif opcode == Op.FORGET:
            number, body = kernel.subject(request)
            self._operations.inodes.forget(number, *_FORGET.unpack_from(body))
        elif opcode == Op.BATCH_FORGET:
            for pair in _BATCH.iter_unpack(kernel.subject(request)[1][_BATCH_HEAD_BYTES:]):
                self._operations.inodes.forget(*pair)
        elif opcode == Op.INTERRUPT:
            target = kernel.interrupted_request(request)
            threading.Thread(target=self._watch, args=(target,), daemon=True).start()
        elif opcode == Op.INIT:
            kernel.send(self._device, kernel.init_reply(request, MAX_DATA_BYTES))
        else:  # the kernel then does without: locks, for one, hold on this node alone
            kernel.send(self._device, kernel.error_reply(unique, errno.ENOSYS))

    def _work(self) -> None:
        while True:
            request = self._waiting.get()
            opcode, unique, _, _ = kernel.header(request)
            try:
                if opcode != Op.WRITE:
                    self._operations.writes.send()
                body = OPERATIONS[opcode](self._operations, *kernel.subject(request))
                reply = kernel.reply(unique, body)
            except Exception as error:  # whatever the lender has sent, the caller must not hang
                number = getattr(error, "errno", 0) or 0
                reply = kernel.error_reply(unique, number if number in _ERRNOS else errno.EIO)
            del self._callers[unique]
            kernel.send(self._device, reply)

    def _watch(self, unique: int) -> None:
        """As on a disk, a signal interrupts nothing, unless it kills."""
        time.sleep(_WATCH_S)
        while pid := self._callers.get(unique):
            if signal.SIGKILL in processes.signals(pid).pending:
                return kernel.send(self._device, kernel.error_reply(unique, errno.EINTR))
            time.sleep(_WATCH_S)
        return None

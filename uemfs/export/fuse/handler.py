"""Gives each of the kernel's requests to its operation."""

import errno
import signal
import time
from functools import partial

from uemfs.export.fuse.operations import OPERATIONS, Operations
from uemfs.export.wire import MAX_DATA_BYTES
from uemfs.fuse import kernel
from uemfs.fuse.calls import FuseCall
from uemfs.fuse.interrupts import signals_of
from uemfs.fuse.kernel import Op
from uemfs.fuse.loop import Work

_KILL_GRACE_S = 0.1  # most calls end by themselves in this time
_ERRNOS = errno.errorcode.keys() - {errno.ENOSYS}  # which would make the kernel ask no more


class ExportHandler:
    transfer_bytes = MAX_DATA_BYTES
    max_serving: float = 8

    def __init__(self, device: int, operations: Operations) -> None:
        self._device, self._operations = device, operations

    def admit(self, call: FuseCall) -> Work | None:
        if call.opcode in OPERATIONS:
            return partial(self._serve, call)
        if call.opcode in (Op.FORGET, Op.BATCH_FORGET):
            for number, lookups in kernel.forgotten(call.request):
                self._operations.inodes.forget(number, lookups)
        elif call.opcode != Op.INIT:  # the kernel does without: locks hold on this node alone
            raise OSError(errno.ENOSYS, "an export does not offer that")
        return None

    def is_interrupted(self, call: FuseCall) -> bool:
        """As on a disk, a signal interrupts nothing, unless it kills."""
        is_late = time.monotonic() >= call.began + _KILL_GRACE_S
        return is_late and bool(call.pid) and signal.SIGKILL in signals_of(call.pid).pending

    def _serve(self, call: FuseCall) -> None:
        try:
            if call.opcode != Op.WRITE:
                self._operations.writes.send()
            body = OPERATIONS[call.opcode](self._operations, *kernel.subject(call.request))
            kernel.send(self._device, kernel.reply(call.unique, body))
        except Exception as error:  # whatever the server has sent, the caller must not hang
            number = getattr(error, "errno", 0) or 0
            kernel.refuse(self._device, call.unique, number if number in _ERRNOS else errno.EIO)

"""The task engine's output streams and reports, which its processes write one at a time."""

import fcntl
import os
import time
from _json import encode_basestring_ascii
from struct import Struct

from .. import wire
from ..order import Order
from ..share import DiskShare
from ..system import KILLED
from .capture import Capture, write_all

_RAN = b'["ran",%s,%d,%.6f,%.6f,%d,%d,%s,%s,%.6f,%d]\n'
_TOKEN = Struct("2Q")  # how much has gone to each spool
_UNREAD_BYTES = 3 << 20  # more than stays undropped behind readers that have read everything
_WAIT_S = 0.05


class FinishedTask:
    __slots__ = (
        *("captures", "interrupted", "reason", "seconds"),
        *("started", "status", "task", "usage"),
    )

    task: bytes
    status: int
    reason: str
    started: float
    seconds: float
    interrupted: bool
    usage: tuple[float, int]  # CPU seconds, and the peak bytes of its largest process
    captures: list[Capture | None]

    @property
    def size(self) -> int:
        stdout, stderr = self.captures
        return (stdout.size if stdout else 0) + (stderr.size if stderr else 0)


class SharedOutput:
    """The lock for writing is a token in a pipe.

    A process that dies while writing takes the token with it, so no report can ever follow
    output that the reports do not account for.
    """

    def __init__(self, order: Order, descriptors: dict[int, int]) -> None:
        # A stream that is not spooled goes to a file of the job's.
        self.spooled = order.paths[1] is None, order.paths[2] is None
        self.directory = descriptors[wire.SHARE]
        self.has_failed = False
        self._order = order
        self._outputs = descriptors[1], descriptors[2]
        self._reports, self._notices = descriptors[3], descriptors[wire.NOTICES]
        self._take_token, self._pass_token = os.pipe()
        os.write(self._pass_token, _TOKEN.pack(0, 0))

    def begin(self, slot: int) -> None:
        """Call it in that slot's worker."""
        self.share = DiskShare(self._order, self.directory, slot)

    def await_room(self, stream: int) -> bool:
        """Whether the user's share has room for more output, if need be once some has been read."""
        if not self.share.room() and self._may_be_read():
            self._notify("wait", wire.STREAMS[stream])
            while not self.share.room() and self._may_be_read():
                time.sleep(_WAIT_S)
            self._notify("go", wire.STREAMS[stream])
        return self.share.room() > 0

    def fail(self, cause: str) -> None:
        """End the member, since no task's output can be kept any more."""
        if not self.has_failed:
            self.has_failed = True
            self._notify("fail", f"cannot keep the job's output: {cause}")

    def send(self, reports: list[bytes]) -> None:
        token = os.read(self._take_token, _TOKEN.size)
        write_all(self._reports, b"".join(reports))
        os.write(self._pass_token, token)

    def send_results(self, results: list[FinishedTask]) -> None:
        totals = list(_TOKEN.unpack(os.read(self._take_token, _TOKEN.size)))
        for result in results:
            self._admit(result, totals)
        for stream in range(len(self._outputs)):
            if printers := [it for it in results if it.captures[stream]]:
                self._lock(stream, fcntl.LOCK_EX)
                for result in printers:
                    self._write(result, stream)
                self._lock(stream, fcntl.LOCK_UN)
        write_all(self._reports, b"".join(map(self._report, results)))
        os.write(self._pass_token, _TOKEN.pack(*totals))

    def _admit(self, result: FinishedTask, totals: list[int]) -> None:
        """Count its output towards the quota, or else discard that."""
        stdout_size, stderr_size = self._spooled_sizes(result)
        most = max(totals[0] + stdout_size, totals[1] + stderr_size)
        if most > self._order.window and not self._order.transient:
            for capture in filter(None, result.captures):
                capture.close()
            result.captures = [None, None]
            self._refuse(result, wire.PAST_QUOTA % self._order.quota)
        else:
            totals[0] += stdout_size
            totals[1] += stderr_size

    def _write(self, result: FinishedTask, stream: int) -> None:
        capture = result.captures[stream]
        assert capture
        try:
            capture.move_to(self._outputs[stream])
        except OSError as error:
            if self.spooled[stream]:
                raise
            capture.close()
            self._refuse(result, f"its `{wire.STREAMS[stream]}` file: {error.strerror}")

    def _refuse(self, result: FinishedTask, cause: str) -> None:
        self.fail(cause)
        result.status = result.status or KILLED
        result.reason = f"cannot keep the task's output: {cause}"

    def _spooled_sizes(self, result: FinishedTask) -> tuple[int, int]:
        stdout, stderr = result.captures
        return (
            stdout.size if stdout and self.spooled[0] else 0,
            stderr.size if stderr and self.spooled[1] else 0,
        )

    def _report(self, result: FinishedTask) -> bytes:
        return _RAN % (
            result.task,
            result.status,
            result.started,
            result.seconds,
            *self._spooled_sizes(result),
            b"true" if result.interrupted else b"false",
            _json(result.reason) if result.reason else b'""',
            *result.usage,
        )

    def _may_be_read(self) -> bool:
        return self._order.transient and self.share.spooled() > _UNREAD_BYTES

    def _notify(self, kind: str, text: str) -> None:
        os.write(self._notices, f"{kind} {text}\n".encode())

    def _lock(self, stream: int, operation: int) -> None:
        """Other nodes may append to the same file."""
        if not self.spooled[stream]:
            try:
                fcntl.lockf(self._outputs[stream], operation)
            except OSError:  # its file system has no locks
                return


def _json(text: str) -> bytes:
    return encode_basestring_ascii(text.encode(errors="backslashreplace").decode()).encode()

"""A process that keeps some slots busy. It is pinned once, and its tasks inherit that."""

import os
import select
import time

from ..order import Order
from ..system import signal
from .outlet import Capture, Outlet
from .slot import NEVER, Slot

MAX_MESSAGE_BYTES = (1 << 17) + 32  # the longest argument that Linux takes, and an index

_REPORT_EVERY_S = 0.1  # a report wakes the shepherd and two daemons, so busy loops save them up
_HUNGRY_REPORT_EVERY_S = 0.01  # the home sends more tasks only when it hears of the last
_SAVED_BYTES = 1 << 18
_JUST_STARTED_S = 0.1
_MAX_SLEEP_S = 86400.0
_RAN = b'["ran",%s,%d,%.6f,%.6f,%d,%d,%s]\n'


class Loop:
    def __init__(self, order: Order, numbers: list[int], queue: int, outlet: Outlet) -> None:
        self._order = order
        self._queue = queue  # shared by all loops; each message is a task
        self._outlet = outlet
        self._free = [Slot(order, number) for number in reversed(numbers)]
        self._running: dict[int, Slot] = {}
        self._pipes: dict[int, tuple[Slot, int]] = {}
        self._message = memoryview(bytearray(MAX_MESSAGE_BYTES))
        self._drawing = True
        self._hungry = False
        self._interrupted = False
        self._reports: list[bytes] = []
        self._captures: tuple[list[Capture], ...] = ([], [])
        self._saved_bytes = 0
        self._reported_at = 0.0
        self._poll = select.poll()

    def run(self) -> bool:
        """Whether it was told to end."""
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.signal(signal.SIGTERM, self._on_term)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGCHLD, signal.SIGTERM))
        self._poll.register(woken, select.POLLIN)
        while True:
            self._fill()
            now = time.monotonic()
            due = self._reported_at + (_HUNGRY_REPORT_EVERY_S if self._hungry else _REPORT_EVERY_S)
            if self._reports and (now >= due or not self._running):
                self._report(now)
            if not (self._running or self._drawing):
                return self._interrupted
            wake_at = self._enforce_limits(now) if self._order.task_time_s else NEVER
            wake_at = min(wake_at, due if self._reports else now + _MAX_SLEEP_S)
            ended = False
            for descriptor, _ in self._poll.poll((wake_at - now) * 1000):
                if descriptor == woken:
                    ended = bool(os.read(woken, 256))
                elif descriptor != self._queue:
                    slot, stream = self._pipes[descriptor]
                    if not slot.collect(stream):
                        self._poll.modify(descriptor, 0)
            if ended:
                self._reap()

    def _fill(self) -> None:
        hungry = False
        while self._free and self._drawing and not hungry:
            try:
                size = os.readv(self._queue, (self._message,))
            except BlockingIOError:
                hungry = True
                continue
            if size:
                self._start(self._free.pop(), bytes(self._message[:size]))
            else:
                self._drawing = False
        if hungry and not self._hungry:
            self._poll.register(self._queue, select.POLLIN)
        elif self._hungry and not hungry:
            self._poll.unregister(self._queue)
        self._hungry = hungry

    def _start(self, slot: Slot, message: bytes) -> None:
        if not slot.start(message):
            self._finish(slot, 0)
            return
        self._running[slot.pid] = slot
        for stream, pipe in enumerate(slot.pipes):
            self._pipes[pipe] = slot, stream
            self._poll.register(pipe, select.POLLIN)
        if self._interrupted:
            slot.signal(signal.SIGTERM)

    def _reap(self) -> None:
        while self._running and (child := os.waitpid(-1, os.WNOHANG))[0]:
            slot = self._running.pop(child[0])
            for pipe in slot.pipes:
                self._poll.unregister(pipe)
            self._finish(slot, os.waitstatus_to_exitcode(child[1]))

    def _finish(self, slot: Slot, code: int) -> None:
        status = slot.finish(code)
        now, sizes = time.monotonic(), [0, 0]
        for stream, capture in enumerate(slot.captures):
            if capture:
                self._captures[stream].append(capture)
                self._saved_bytes += capture.size
                sizes[stream] = capture.size if self._outlet.spooled[stream] else 0
        seconds, cut = now - slot.started, b"true" if self._interrupted else b"false"
        self._reports.append(
            _RAN % (slot.task, status, time.time() - seconds, seconds, *sizes, cut)
        )
        self._free.append(slot)
        if status and self._order.failfast:
            self._drawing = False
        if self._saved_bytes > _SAVED_BYTES or not self._drawing:
            self._report(now)

    def _report(self, now: float) -> None:
        self._outlet.send(self._reports, self._captures)
        self._reports, self._captures, self._saved_bytes = [], ([], []), 0
        self._reported_at = now

    def _enforce_limits(self, now: float) -> float:
        """Returns when to look again."""
        self._reap()  # or a task that ended while we were held up would be taken for late
        for slot in self._running.values():
            if slot.deadline <= now:
                slot.on_deadline(now)
        return min((slot.deadline for slot in self._running.values()), default=NEVER)

    def _on_term(self, number: int, frame: object) -> None:
        """The shepherd signals every process that it finds, but may have missed the newest."""
        if self._interrupted:
            return
        self._interrupted, self._drawing = True, False
        for slot in self._running.values():
            if time.monotonic() - slot.started < _JUST_STARTED_S:
                slot.signal(signal.SIGTERM)

"""The process that keeps one slot busy. It is pinned once, and its tasks inherit that.

It is a subreaper and runs one task at a time, so every process beneath it is that task's.
"""

import os
import select
import time

from ..order import Order
from ..system import NEVER, become_subreaper, signal, wakeup_pipe
from .output import FinishedTask, SharedOutput
from .slot import Slot
from .spawner import child_signals

MAX_MESSAGE_BYTES = (1 << 17) + 32  # the longest argument that Linux takes, and an index

# A report wakes the shepherd and two daemons, so workers batch them, all at the same moments.
_REPORT_EVERY_S = 0.2  # well within the half second of work that the home sends ahead
_SAVED_BYTES = 1 << 18
_TICK_S = 0.5  # the length of a stop is known to within this


class SlotWorker:
    def __init__(self, order: Order, number: int, queue: int, output: SharedOutput) -> None:
        become_subreaper()
        output.begin(number)
        self._fails_fast = "failfast" in order.settings and "retry" not in order.settings
        self._queue = queue  # shared by all workers; each message is a task
        self._output = output
        self._slot = Slot(order, number, output)
        self._message = memoryview(bytearray(MAX_MESSAGE_BYTES))
        self._takes_tasks = True
        self._continued = False
        self._results: list[FinishedTask] = []
        self._saved_bytes = 0
        # What is saved must fit in the spool at once, since none of it is read before its report.
        self._most_bytes = min(_SAVED_BYTES, order.quota)
        self._report_at = 0.0
        self._woken = wakeup_pipe()
        self._child_ended = child_signals()
        signal.signal(signal.SIGTERM, self._on_term)
        signal.signal(signal.SIGCONT, self._on_continue)

    def run(self) -> bool:
        """Run tasks until there are no more. Returns whether it was told to end."""
        slot = self._slot
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGCONT))
        while message := self._next_task():
            if slot.start(message):
                self._wait_for_task(slot)
            self._save(slot.finish())
            if slot.has_survivors:
                self._leave_survivors()
        self._report()
        return slot.is_interrupted

    def _next_task(self) -> bytes:
        """The next task, or nothing if there will be none."""
        while self._takes_tasks and not self._output.has_failed:
            try:
                return bytes(self._message[: os.readv(self._queue, (self._message,))])
            except BlockingIOError:
                self._report()  # the home sends more tasks only when it hears of the last
                if self._woken in dict(self._poll(self._queue).poll()):
                    os.read(self._woken, 256)
        return b""

    def _wait_for_task(self, slot: Slot) -> None:
        poll, now = self._poll(*slot.pipes, self._child_ended), time.monotonic()
        while slot.is_running:
            if self._results and now >= self._report_at:
                self._report()
            if now >= slot.show_at:
                slot.show_output()
            wake_at = self._report_at if self._results else slot.show_at
            if slot.deadline < NEVER:
                wake_at = min(wake_at, slot.deadline, now + _TICK_S)
            events = poll.poll(None if wake_at == NEVER else max(wake_at - now, 0) * 1000)
            before, now = now, time.monotonic()
            if self._continued:
                self._continued = False
                slot.postpone(now - before)
            for descriptor, _ in events:
                if descriptor in (self._child_ended, self._woken):
                    os.read(descriptor, 256)
                    slot.reap()
                elif not slot.collect(slot.pipes.index(descriptor)):
                    poll.unregister(descriptor)
            if now >= slot.deadline:
                slot.reap()  # or a task that ended while we were held up would be taken for late
                if slot.is_running and now >= slot.deadline:
                    slot.on_deadline(now)

    def _poll(self, *descriptors: int) -> "select.poll":
        poll = select.poll()
        for descriptor in (*descriptors, self._woken):
            poll.register(descriptor, select.POLLIN)
        return poll

    def _save(self, result: FinishedTask) -> None:
        size = result.size
        if self._saved_bytes + size > self._most_bytes:
            self._report()
        self._results.append(result)
        self._saved_bytes += size
        if result.status and self._fails_fast:
            self._takes_tasks = False
        if size > self._most_bytes:
            self._report()

    def _report(self) -> None:
        if self._results:
            self._output.send_results(self._results)
            self._results, self._saved_bytes = [], 0
            self._report_at = (time.monotonic() // _REPORT_EVERY_S + 1) * _REPORT_EVERY_S

    def _leave_survivors(self) -> None:
        """Continue in a child, so that unkillable processes are not counted to the next task."""
        if pid := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            os._exit(code if code >= 0 else 1)
        become_subreaper()

    def _on_term(self, number: int, frame: object) -> None:
        self._takes_tasks = False
        self._slot.interrupt()

    def _on_continue(self, number: int, frame: object) -> None:
        self._continued = True

"""Joining a running job to this process: streams both ways, and signals."""

from __future__ import annotations

import errno
import os
import threading
import time
from _queue import Empty, SimpleQueue  # queue is slow to import
from functools import partial

from uemfs.cli import signals
from uemfs.cli.signals import ENDING, TICK_S, signal
from uemfs.cli.streams import NAMES, STDERR, STDIN, STDOUT, complain, copy, read_input
from uemfs.client.job import Job, after, feed_until_closed, send
from uemfs.client.text import command

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import TypeVar

    from uemfs.client.files import Interrupted
    from uemfs.client.job import Stream

    T = TypeVar("T")

# A local program that a signal ends is gone at once, so its backlog must not hold us for ever.
STALL_S = 8.0  # without any of it being taken
LAST_OUTPUT_S = 1.0  # on a terminal, or when the signal is repeated

_SEND_S = 2.0
_PASS_ON_S = 10.0  # enough for a daemon to restart
_REPEAT_S = 0.5  # `timeout` and a closing terminal each send their signal twice
_SLICE_BYTES = 1 << 16  # so that a slow reader is seen to make progress
_NEVER = float("inf")
_OUT_OF_REACH = (errno.EHOSTDOWN, errno.EINTR)
_HANDLED = (*ENDING, *signals.USER, signal.SIGTSTP)


def input_is_empty() -> bool:
    return os.path.samestat(os.fstat(STDIN), os.stat(os.devnull))


def suspend(job: Job, program: str) -> None:
    """Stop the job and then this process, and start the job when this process goes on."""
    _send_verb(job, program, ["stop"], after(_SEND_S))
    signals.stop_self()
    _send_verb(job, program, ["start"], after(_PASS_ON_S))


class AttachedJob:
    """Threads move the data; all that they or a signal bring about is handled in one loop."""

    def __init__(self, job: Job, program: str = "uem run") -> None:
        self.info: dict[str, str] = {}  # of the ended job, if its reason is news to the user
        self._job, self._program = job, program
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()  # safe in a signal handler
        self._suspend: Callable[[], None] = partial(suspend, job, program)
        self._interrupts = 0
        self._open_streams = {STDOUT, STDERR}
        self._written = dict.fromkeys(self._open_streams, 0)
        self._received: dict[int, float] = {}  # the signals that came, and when each first did
        self._has_ended = False
        self._undelivered = 0  # an ending signal that the job has not been given
        self._status: int | None = None
        self._deadline = self._patience_s = _NEVER
        self._progress_at = 0.0

    def run_with_terminal(self, has_input: bool) -> int:
        from uemfs.cli import terminal

        def resize() -> None:
            _send_verb(self._job, self._program, terminal.pty_command(), after(_SEND_S))

        def suspend_cooked() -> None:
            with cooked():
                suspend(self._job, self._program)
            resize()

        signal.signal(signal.SIGWINCH, lambda *_: self._events.put(resize))
        self._events.put(resize)  # the window may have changed while the job waited
        with terminal.raw() as cooked:
            self._suspend = suspend_cooked
            return self.run(has_input)

    def run(self, has_input: bool) -> int:
        """Once its output is written: the job's exit status, or minus the signal to die by."""
        signals.handle(_HANDLED, self._signalled)
        self._spawn(self._await_end, self._job_ended)  # first, since it takes the most requests
        self._spawn(partial(self._copy, "stdout", STDOUT), self._open_streams.discard)
        self._spawn(partial(self._copy, "stderr", STDERR), self._open_streams.discard)
        if has_input:
            self._spawn(self._feed, lambda _: None)
        try:
            while self._status is None or (self._open_streams and not self._is_late()):
                try:
                    handle = self._events.get(timeout=TICK_S)
                except Empty:
                    continue
                handle()
        finally:
            signals.restore(_HANDLED)
        if self._undelivered and self._status >= 0:  # it came too late for the job
            self._status = -self._undelivered
        if self._status < 0:
            signals.die_soon(-self._status)
        if self._open_streams:
            self._report_dropped_output()
        return self._status

    def _spawn(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        def report() -> None:
            try:
                result = work()
            except Exception as error:
                self._events.put(partial(_raise, error))
            else:
                self._events.put(partial(then, result))

        threading.Thread(target=report, daemon=True).start()

    def _feed(self) -> None:
        # With SIGTTIN blocked, a background read of the terminal fails instead of stopping us.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        feed_until_closed(self._job, _input_when_in_foreground())

    def _copy(self, stream: Stream, descriptor: int) -> int:
        for chunk in self._job.stream(stream):
            for start in range(0, len(chunk), _SLICE_BYTES):
                copy([chunk[start : start + _SLICE_BYTES]], descriptor)
                self._progress_at = time.monotonic()
                self._written[descriptor] += min(_SLICE_BYTES, len(chunk) - start)
        return descriptor

    def _await_end(self) -> tuple[int, dict[str, str]]:
        status = self._job.wait()
        try:
            return status, self._job.info()
        except FileNotFoundError:  # somebody has released it
            return status, {}

    def _job_ended(self, end: tuple[int, dict[str, str]]) -> None:
        (status, info), self._has_ended = end, True
        if self._status is not None:
            return
        self._status, self.info = status, info
        if (number := status - 128) in self._received:
            self._end_by(number)
            plain = f"({signal.strsignal(number)})", f"status {status}"
            if info.get("reason", "").endswith(plain):
                self.info = {}
        elif self._undelivered:
            self._end_by(self._undelivered)

    def _end_by(self, number: int, soon: bool = False) -> None:
        """Only the job's backlog is left."""
        self._status, self._patience_s, self._progress_at = -number, STALL_S, time.monotonic()
        if soon or os.isatty(STDOUT):
            self._deadline = min(self._deadline, time.monotonic() + LAST_OUTPUT_S)

    def _is_late(self) -> bool:
        return time.monotonic() >= min(self._deadline, self._progress_at + self._patience_s)

    def _report_dropped_output(self) -> None:
        cuts = (f"{NAMES[it]} after {self._written[it]} bytes" for it in sorted(self._open_streams))
        verb = "is" if self._has_ended else "may be"
        complain(self._program, f"the job's output {verb} cut short: dropped {' and '.join(cuts)}")

    def _signalled(self, number: int) -> None:
        self._interrupts += number == signal.SIGINT
        self._undelivered = number if number in ENDING else self._undelivered
        self._events.put(partial(self._pass_on, number, self._interrupts))

    def _pass_on(self, number: int, interrupts: int) -> None:
        from signal import Signals  # slow to import

        if number == signal.SIGTSTP:
            self._suspend()
            self._progress_at = time.monotonic()
            return
        now = time.monotonic()
        is_second_ctrl_c = number == signal.SIGINT and interrupts > 1
        is_repeat = is_second_ctrl_c or now - self._received.setdefault(number, now) > _REPEAT_S
        if self._status is not None:
            if number in ENDING:
                self._end_by(number, soon=is_repeat)
        elif is_second_ctrl_c:
            _send_verb(self._job, self._program, ["signal", "KILL"], after(_SEND_S))
            self._end_by(number, soon=True)
        else:
            words, late = ["signal", Signals(number).name.removeprefix("SIG")], after(_PASS_ON_S)
            refusal = _send_verb(
                self._job,
                self._program,
                words,
                lambda: self._interrupts > max(interrupts, 1) or bool(late and late()),
            )
            if not refusal and number == self._undelivered:
                self._undelivered = 0
            elif refusal in _OUT_OF_REACH and number in ENDING:  # it ends with its handle
                self._end_by(number, soon=True)


def _send_verb(job: Job, program: str, words: list[str], interrupted: Interrupted) -> int:
    """The error's number, or 0. A server that hangs answers no interruption, hence the thread."""
    answers: SimpleQueue[OSError | None] = SimpleQueue()

    def ask() -> None:
        try:
            send(job, command(*words), interrupted)
            answers.put(None)
        except OSError as error:
            answers.put(error)

    threading.Thread(target=ask, daemon=True).start()
    while True:
        try:
            error = answers.get(timeout=TICK_S)
            break
        except Empty:
            if interrupted and interrupted():
                error = OSError(errno.EINTR, "")
                break
    # Any other refusal means that the job has just ended, which `wait` will report.
    if error and error.errno in _OUT_OF_REACH:
        cause = error.strerror if error.errno == errno.EHOSTDOWN else "no answer came"
        complain(program, f"could not pass on `{' '.join(words)}`: {cause}")
    return (error.errno or errno.EIO) if error else 0


def _input_when_in_foreground() -> Iterator[bytes]:
    while True:
        try:
            yield from read_input()
            return
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(STDIN):
                raise OSError(error.errno, error.strerror, "standard input") from None
            time.sleep(TICK_S)


def _raise(error: Exception) -> None:
    raise error

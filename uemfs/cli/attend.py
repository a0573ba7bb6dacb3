"""Joining a running job to this process: streams both ways, and signals."""

from __future__ import annotations

import errno
import os
import signal
import threading
import time
from _queue import Empty, SimpleQueue  # queue is slow to import
from functools import partial

from uemfs.cli.streams import INTERRUPTED, STDERR, STDIN, STDOUT, complain, copy, read_input
from uemfs.client.job import Job, after, offer, send
from uemfs.client.text import command

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import TypeVar

    from uemfs.client.files import Interrupted

    T = TypeVar("T")

LAST_OUTPUT_S = 0.5  # how long the backlog of a job that we ended may go on printing

_TICK_S = 0.25  # a signal that lands on another thread does not wake this one
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_HANDLED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)


def input_is_empty() -> bool:
    return os.path.samestat(os.fstat(STDIN), os.stat(os.devnull))


class Attendant:
    """Threads move the data; all that they or a signal bring about is handled in one loop."""

    def __init__(self, job: Job, speaker: str = "uem run") -> None:
        self.cut_short = False  # we passed on a signal that asks a program to end
        self._job, self._speaker = job, speaker
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()  # safe in a signal handler
        self._interrupts = 0
        self._open_streams = 2
        self._status: int | None = None
        self._deadline = float("inf")

    def attend_with_terminal(self, has_input: bool) -> int:
        from uemfs.cli import terminal

        def resize() -> None:
            self._tell(terminal.pty_command(), after(LAST_OUTPUT_S))

        signal.signal(signal.SIGWINCH, lambda *_: self._events.put(resize))
        self._events.put(resize)  # the window may have changed while the job waited
        with terminal.raw():
            return self.attend(has_input)

    def attend(self, has_input: bool) -> int:
        """The job's exit status, once its output has been written."""
        for number in _HANDLED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._signalled)
        self._spawn(lambda: copy(self._job.stream("stdout"), STDOUT), self._stream_ended)
        self._spawn(lambda: copy(self._job.stream("stderr"), STDERR), self._stream_ended)
        self._spawn(self._job.wait, self._job_ended)
        if has_input:
            self._spawn(self._feed, lambda _: None)
        while self._status is None or (self._open_streams and time.monotonic() < self._deadline):
            try:
                handle = self._events.get(timeout=_TICK_S)
            except Empty:
                continue
            handle()
        signal.signal(signal.SIGINT, signal.default_int_handler)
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
        offer(self._job, _input_when_in_foreground())

    def _stream_ended(self, _: None) -> None:
        self._open_streams -= 1

    def _job_ended(self, status: int) -> None:
        self._status = status
        if status and self.cut_short:
            self._deadline = time.monotonic() + LAST_OUTPUT_S

    def _signalled(self, number: int, _: object) -> None:
        self._interrupts += number == signal.SIGINT
        self._events.put(partial(self._pass_on, signal.Signals(number)))

    def _pass_on(self, number: signal.Signals) -> None:
        self.cut_short |= number in _ENDING
        if number == signal.SIGTSTP:
            self._suspend()
        elif self._status is not None:
            if number in _ENDING:  # only its backlog is left to end
                self._status, self._deadline = 128 + number, 0
        elif number == signal.SIGINT and self._interrupts > 1:
            self._tell(["signal", "KILL"], after(LAST_OUTPUT_S))
            self._status, self._deadline = INTERRUPTED, 0
        else:
            self._tell(["signal", number.name.removeprefix("SIG")], lambda: self._interrupts > 1)

    def _suspend(self) -> None:
        self._tell(["stop"], after(LAST_OUTPUT_S))
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._signalled)
        self._tell(["start"], lambda: self._interrupts > 1)

    def _tell(self, words: list[str], interrupted: Interrupted) -> None:
        try:
            send(self._job, command(*words), interrupted)
        except OSError as error:
            # Any other refusal means that the job has just ended, which `wait` will report.
            if error.errno == errno.EHOSTDOWN:
                complain(self._speaker, f"could not pass on `{' '.join(words)}`: {error.strerror}")


def _input_when_in_foreground() -> Iterator[bytes]:
    while True:
        try:
            yield from read_input()
            return
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(STDIN):
                raise OSError(error.errno, error.strerror, "standard input") from None
            time.sleep(_TICK_S)


def _raise(error: Exception) -> None:
    raise error

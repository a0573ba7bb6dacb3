"""Behaving towards signals as a local program does.

A command that a signal ends cleans up and then dies by that signal. Its status alone would not
do: a shell leaves a loop only if the program that it waited for was killed by Ctrl-C.
"""

from __future__ import annotations

import os
import threading

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    import signal as signal
    from collections.abc import Callable, Iterable
    from typing import NoReturn
else:
    import _signal as signal  # the same without enums, which would add 1 ms to `uem run`

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER = (signal.SIGUSR1, signal.SIGUSR2)
FATAL = (*ENDING, *USER, signal.SIGALRM, signal.SIGXCPU)  # unless they are handled

TICK_S = 0.25  # a signal that lands on another thread does not wake the main one
CLEAN_UP_S = 3.0


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def not_ignored(numbers: Iterable[signal.Signals]) -> list[signal.Signals]:
    """What was ignored at the start, as under nohup or `&`, stays ignored."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def handle(numbers: Iterable[signal.Signals], handler: Callable[[int], object]) -> None:
    for number in not_ignored(numbers):
        signal.signal(number, lambda number, _: handler(number))


def restore(numbers: Iterable[signal.Signals] = FATAL) -> None:
    for number in not_ignored(numbers):
        signal.signal(number, signal.SIG_DFL)


def raise_on_ctrl_c() -> None:
    for number in not_ignored([signal.SIGINT]):
        signal.signal(number, signal.default_int_handler)


def raise_on_first() -> None:
    """The first fatal signal raises Signalled. Later ones pass, so that cleaning up ends."""

    def leave(number: int) -> None:
        ignore_fatal()
        raise Signalled(number)

    handle(FATAL, leave)


def ignore_fatal() -> None:
    handle(FATAL, lambda _: None)  # children would inherit SIG_IGN


class SignalsDelayed:
    """A block that a fatal signal does not cut short. Signalled is raised at its end."""

    def __init__(self, may_hang: bool = False) -> None:
        self._may_hang = may_hang
        self._number = 0

    def __enter__(self) -> None:
        self._handlers = {number: signal.getsignal(number) for number in FATAL}
        handle(FATAL, self._note)

    def __exit__(self, *_: object) -> None:
        if self._number:
            raise Signalled(self._number)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int) -> None:
        self._number = self._number or number
        if self._may_hang:
            die_soon(number)


def stop_self() -> None:
    """As Ctrl-Z would have. Returns once this process is continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def die_soon(number: int) -> None:
    """However what is left to do goes: it may wait for a dead server, or write to a full pipe."""
    _prepare_death(number)
    timer = threading.Timer(CLEAN_UP_S, _kill_self, [number])
    timer.daemon = True
    timer.start()


def die(number: int) -> NoReturn:
    _prepare_death(number)
    _kill_self(number)


def _prepare_death(number: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
    restore()
    signal.signal(number, signal.SIG_DFL)


def _kill_self(number: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container is immune

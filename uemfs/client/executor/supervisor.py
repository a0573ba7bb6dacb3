"""The parent of a worker, which forks another when it dies.

A worker reads calls and writes answers itself, so it may die in the middle of either. Its parent
then writes the exit status between two marks, and drops all input up to the caller's mark.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NoReturn

from uemfs.client.executor.frames import MarkedStream


def supervise(calls: Iterator[bytes], answers: int, mark: bytes) -> Iterator[bytes]:
    """Returns only in each new worker, with the input that is left for it."""
    # A signal to the whole job is the worker's to handle. TERM means that the job is ending.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTERM})
    stream = MarkedStream(calls, mark)
    while pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if -status in signal.sigpending() or not _report(status, stream, answers, mark):
            _end_with(status)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return chain([stream.held], calls)


def _report(status: int, calls: MarkedStream, answers: int, mark: bytes) -> bool:
    """Whether the caller wants another worker."""
    with suppress(OSError):
        os.write(answers, b"%b%d%b" % (mark, status, mark))
        for _ in calls.until_mark():
            pass
        return not calls.has_ended
    return False


def _end_with(status: int) -> NoReturn:
    if -status in signal.sigpending():
        signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os._exit(status if status >= 0 else 128 - status)

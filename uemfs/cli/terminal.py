"""Connecting this process's terminal to a job's pseudo-terminal."""

import os
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from uemfs.cli.streams import STDERR, STDIN, STDOUT


def pty_command() -> list[str]:
    """With the size of our window, if we have one."""
    for descriptor in (STDIN, STDOUT, STDERR):
        with suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return ["pty", *map(str, size)]
    return ["pty"]


@contextmanager
def raw() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Every key goes to the job, Ctrl-C and Ctrl-Z too. What it gives undoes that for a while."""
    if not os.isatty(STDIN):
        yield nullcontext
        return
    before = termios.tcgetattr(STDIN)

    def restore() -> None:
        with suppress(termios.error):  # it has hung up
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)

    @contextmanager
    def cooked() -> Iterator[None]:
        restore()
        yield
        with suppress(termios.error):
            tty.setraw(STDIN, termios.TCSANOW)

    tty.setraw(STDIN, termios.TCSANOW)  # what has been typed ahead stays
    try:
        yield cooked
    finally:
        restore()

"""Lending this process's terminal to a job that has one."""

import os
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from uemfs.cli.streams import STDERR, STDIN, STDOUT


def pty_command() -> list[str]:
    """With the size of our window, if we have one."""
    for descriptor in (STDIN, STDOUT, STDERR):
        with suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return ["pty", *map(str, size)]
    return ["pty"]


@contextmanager
def raw() -> Iterator[None]:
    """Every key goes to the job, Ctrl-C and Ctrl-Z too."""
    if not os.isatty(STDIN):
        yield
        return
    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)  # what has been typed ahead stays
    try:
        yield
    finally:
        with suppress(termios.error):  # it has hung up
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)

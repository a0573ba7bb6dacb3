"""The command's own standard streams, unbuffered."""

from __future__ import annotations

import os
import select

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

STDIN, STDOUT, STDERR = 0, 1, 2

# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141

_CHUNK_BYTES = 1 << 20


def ensure_open() -> None:
    """Put /dev/null behind a closed stream, whose number a socket would otherwise get."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def read_input() -> Iterator[bytes]:
    while True:
        try:
            chunk = os.read(STDIN, _CHUNK_BYTES)
        except BlockingIOError:
            select.select([STDIN], [], [])
            continue
        if not chunk:
            return
        yield chunk


def copy(chunks: Iterable[bytes], descriptor: int = STDOUT) -> None:
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])


def show(text: str, descriptor: int = STDOUT) -> None:
    copy([f"{text}\n".encode()], descriptor)


def complain(speaker: str, matter: str | OSError) -> None:
    if isinstance(matter, OSError):
        culprit = "" if matter.filename is None else f"{matter.filename}: "
        matter = culprit + (matter.strerror or str(matter))
    try:
        show(f"{speaker}: " + "\n".join(map(printable, matter.split("\n"))), STDERR)
    except OSError:
        return  # there is nobody left to tell


def printable(text: str) -> str:
    """The text on one line, with nothing in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

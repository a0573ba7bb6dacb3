"""The command's own standard streams, unbuffered."""

from __future__ import annotations

import errno
import os
import select

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

STDIN, STDOUT, STDERR = 0, 1, 2

NAMES = {STDOUT: "standard output", STDERR: "standard error"}

_CHUNK_BYTES = 1 << 20


def ensure_open() -> None:
    """Put /dev/null behind a closed stream, whose number a socket would otherwise get."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        if descriptor == STDOUT:  # where a write must still fail
            os.close(descriptor)
            os.open(os.devnull, os.O_RDONLY)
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


def copy(chunks: Iterable[bytes], descriptor: int = STDOUT, name: str = "") -> None:
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except OSError as error:
                raise write_error(error, descriptor, name) from None


def confirm(descriptor: int = STDOUT, name: str = "") -> None:
    """NFS may report a full disk only when a file is closed."""
    try:
        os.close(os.dup(descriptor))
    except OSError as error:
        raise write_error(error, descriptor, name) from None


def write_error(error: OSError, descriptor: int, name: str = "") -> OSError:
    """The error with the name of the file, and of its disk if that is full."""
    cause = error.strerror
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        point = os.path.realpath(f"/proc/self/fd/{descriptor}")
        if not point.startswith("/dev/") or os.path.isfile(f"/proc/self/fd/{descriptor}"):
            while not os.path.ismount(point):
                point = os.path.dirname(point)
            cause = f"{cause} (the disk mounted at {point})"
    return OSError(error.errno, cause, name or NAMES.get(descriptor))


def show(text: str, descriptor: int = STDOUT) -> None:
    copy([f"{text}\n".encode()], descriptor)


def complain(program: str, message: str | OSError) -> None:
    if isinstance(message, OSError):
        prefix = "" if message.filename is None else f"{message.filename}: "
        message = prefix + (message.strerror or str(message))
    try:
        show(f"{program}: " + "\n".join(map(printable, message.split("\n"))), STDERR)
    except OSError:
        return  # there is nobody left to tell


def printable(text: str) -> str:
    """The text on one line, with nothing in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)

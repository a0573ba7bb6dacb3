"""Where the output goes that the journal has kept: to the file of `-o`, or to `--reduce`."""

import os
import signal
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import IO

from uemfs.cli import signals
from uemfs.cli.streams import STDOUT, confirm, copy
from uemfs.model.outcome import SIGNALLED
from uemfs.node.shepherd.engine.shell import Shell

_WRITE_BYTES = 1 << 16


def open_output(path: str, mode: str) -> IO[bytes]:
    return open(STDOUT if path == "-" else path, mode, buffering=0, closefd=path != "-")


def save(path: str, outputs: Callable[[], Iterable[bytes]], is_resumable: bool) -> None:
    """No signal cuts a regular file short. A pipe may never be read, so there the next one does."""
    is_regular = path != "-" and _is_regular(path)
    if not is_regular:
        signals.raise_on_first()
    try:
        with (
            signals.SignalsDelayed() if is_regular else nullcontext(),
            open_output(path, "wb") as file,
        ):
            _write(outputs(), file, "" if path == "-" else path)
    except OSError as error:
        if not is_regular:
            raise
        kept = "the journal has it all, so make room and run the same command again"
        kept = kept if is_resumable else _keep_elsewhere(outputs())
        raise OSError(error.errno, f"{error.strerror}; it is incomplete: {kept}", path) from None


def reduce(line: str, outputs: Iterable[bytes]) -> int:
    command = Shell(dict(os.environb)).command(os.fsencode(line))
    with ExitStack() as stack:
        reducer = None
        try:
            with signals.SignalsDelayed():  # until we know which process to pass them to
                reducer = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            assert reducer.stdin
            with suppress(BrokenPipeError):
                copy(_joined(outputs), reducer.stdin.fileno())
            reducer.stdin.close()
            code = reducer.wait()
        except signals.Signalled as signalled:
            if reducer:  # or it would take the part that it has read for the whole
                reducer.send_signal(signalled.number)
                signals.die_soon(signalled.number)
                reducer.wait()
            raise
    return code if code >= 0 or code == -signal.SIGPIPE else SIGNALLED - code


def _is_regular(path: str) -> bool:
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return True


def _keep_elsewhere(outputs: Iterable[bytes]) -> str:
    with suppress(OSError):
        descriptor, path = tempfile.mkstemp(prefix="uem-map-")
        try:
            with open(descriptor, "wb", buffering=0) as file:
                _write(outputs, file, path)
        except OSError:
            os.unlink(path)
            raise
        return f"all the output is in {path}"
    return "--resume FILE would have kept the output"


def _write(outputs: Iterable[bytes], file: IO[bytes], name: str) -> None:
    copy(_joined(outputs), file.fileno(), name)
    confirm(file.fileno(), name)


def _joined(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) >= _WRITE_BYTES:
            yield bytes(held)
            held.clear()
    yield bytes(held)

"""A lasting process that makes the calls that it is sent, and answers each in order."""

import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress

import cloudpickle

from uemfs.client.executor.frames import bodies, frame
from uemfs.client.executor.same_host import CallerListener
from uemfs.client.executor.supervisor import supervise

_READ_BYTES = 1 << 16
_STREAMS = "stdin", "stdout", "stderr"


def start(ready: bytes, mark: bytes) -> None:
    listener = None
    with suppress(OSError):  # its standard streams will do
        listener = CallerListener()
    os.write(1, listener.offer + ready if listener else ready)
    serve(listener, mark)


def serve(listener: CallerListener | None = None, mark: bytes = b"") -> None:
    """SIGINT raises KeyboardInterrupt in a call, as in the caller. Between calls it ends us."""
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _make_calls(listener, mark)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _make_calls(listener: CallerListener | None, mark: bytes) -> None:
    calls, answers = os.dup(0), os.dup(1)
    # What a function reads or prints must not be taken for a call or an answer.
    standard = os.open(os.devnull, os.O_RDONLY), os.dup(2), os.dup(2)
    for number, descriptor in enumerate(standard):
        os.dup2(descriptor, number)
    _flush()
    sys.stdout = open(1, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    private = [calls, answers]
    if listener and (connection := listener.accept(otherwise=calls)) is not None:
        private.append(connection)  # the streams stay open, for their end tells of ours
        calls = answers = connection
    chunks = iter(lambda: os.read(calls, _READ_BYTES), b"")
    if mark:
        chunks = supervise(chunks, answers, mark)
    pid = os.getpid()

    def close_in_child() -> None:
        """A child that kept the pipes open would hide the worker's death from the caller."""
        while private:
            os.close(private.pop())

    os.register_at_fork(after_in_child=close_in_child)
    for some in bodies(chunks):
        for call in some:
            rest = memoryview(frame(_answer(call, pid)))
            _restore(standard)
            _flush()
            while rest:
                rest = rest[os.write(answers, rest) :]


def _answer(call: bytes, pid: int) -> bytes:
    """A pickle of the seconds taken, a traceback if it raised, and the value or exception."""
    began = time.monotonic()
    try:
        function, arguments, keywords = pickle.loads(call)
        began = time.monotonic()  # after any imports
        result = function(*arguments, **keywords)
        if os.getpid() != pid:
            sys.exit()
        trace, value = "", cloudpickle.dumps(result)
    except BaseException as error:
        if os.getpid() != pid:
            _end_child(error)
        trace, value = _described(error)
    return pickle.dumps((time.monotonic() - began, trace, value))


def _described(error: BaseException) -> tuple[str, bytes]:
    trace = summary = type(error).__name__
    with suppress(BaseException):
        trace, summary = traceback.format_exc(), repr(error)
    try:
        return trace, cloudpickle.dumps(error)
    except BaseException:
        return trace, pickle.dumps(RuntimeError(f"{summary}, which cannot be pickled"))


def _end_child(error: BaseException) -> None:
    """A process that the call forked has come to the call's end, and must not answer it too."""
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            traceback.print_exc()
        _flush()
    finally:
        os._exit(status)


def _restore(standard: tuple[int, ...]) -> None:
    """Open again the standard streams that a call has closed."""
    for number, name in enumerate(_STREAMS):
        try:
            os.get_inheritable(number)
        except OSError:
            os.dup2(standard[number], number)
        if getattr(getattr(sys, name), "closed", False):
            mode = "w" if number else "r"
            setattr(sys, name, open(number, mode, 1, errors="backslashreplace", closefd=False))  # noqa: SIM115


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()


if __name__ == "__main__":  # as the first release starts it, with its `sys.path` for arguments
    sys.path[:0] = sys.argv[1:]
    serve()

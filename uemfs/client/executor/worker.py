"""A lasting process that makes the calls on its standard input, and answers each in order."""

import os
import pickle
import sys
import time
import traceback

import cloudpickle

from uemfs.client.executor.frames import bodies, frame

_READ_BYTES = 1 << 16


def serve() -> None:
    """The arguments are the caller's `sys.path`, so that its modules are found."""
    sys.path[:0] = sys.argv[1:]
    calls, answers = os.dup(0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a function prints must not be taken for an answer
    sys.stdout = sys.stderr
    for some in bodies(iter(lambda: os.read(calls, _READ_BYTES), b"")):
        for call in some:
            answers.write(frame(_answer(call)))
            answers.flush()


def _answer(call: bytes) -> bytes:
    """A pickle of the seconds taken, a traceback if it raised, and the value or exception."""
    began = time.monotonic()
    try:
        function, arguments, keywords = pickle.loads(call)
        began = time.monotonic()  # after any imports
        trace, value = "", cloudpickle.dumps(function(*arguments, **keywords))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            value = cloudpickle.dumps(error)
        except Exception:
            value = pickle.dumps(RuntimeError(f"{error!r}, which cannot be pickled"))
    return pickle.dumps((time.monotonic() - began, trace, value))


if __name__ == "__main__":
    serve()

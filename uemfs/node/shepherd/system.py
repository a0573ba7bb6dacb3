"""Small things that the standard library has only in modules too heavy for a shepherd."""

import ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the same, without enum

__all__ = [
    "KILLED",
    "RLIMIT_LOCKS",
    "SIGNALLED",
    "become_subreaper",
    "read_file",
    "signal",
    "write_file",
]

# Linux has not enforced this limit since 2.4.25, yet every child inherits it, whatever it does
# to its session or environment. So its soft value serves to mark a member's processes.
RLIMIT_LOCKS = 10

SIGNALLED = 128  # plus the signal's number, as an exit status
KILLED = SIGNALLED + signal.SIGKILL

_READ_BYTES = 1 << 16
_PR_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


def become_subreaper() -> None:
    """From now on, an orphan among this process's descendants becomes its child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def read_file(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while more := os.read(descriptor, _READ_BYTES):
            content += more
        return content
    finally:
        os.close(descriptor)


def write_file(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)

"""Small things that the standard library has only in modules too heavy for a shepherd."""

import ctypes
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
else:
    import _signal as signal

# Linux has not enforced this limit since 2.4.25, yet every child inherits it, whatever it does
# to its session or environment. So its soft value serves to mark a member's processes.
RLIMIT_LOCKS = 10

# A Python built against glibc 2.12, as conda-forge's were until 2024, has no names for these.
O_PATH, SEEK_DATA = 0o10000000, 3
F_SETPIPE_SZ, F_GETPIPE_SZ = 1031, 1032

NEVER = float("inf")

# Exit statuses, as in model/outcome.py
TIMED_OUT, NOT_RUNNABLE, NOT_FOUND = 124, 126, 127
SIGNALLED = 128  # plus the signal's number
KILLED = SIGNALLED + signal.SIGKILL

_READ_BYTES = 1 << 16
_MAX_ERROR_CHARS = 400
_PR_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


def become_subreaper() -> None:
    """From now on, an orphan among this process's descendants becomes its child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wakeup_pipe() -> int:
    """A descriptor that becomes readable whenever this process handles a signal."""
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    return woken


def close_all_but(kept: "list[int]") -> None:
    """The first three stay open too. Without close_range(2), a range would be closed one by one."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            os.closerange(descriptor, descriptor + 1)  # silent about the listing's own


def mark_of(pid: int) -> int:
    """0 for none. Not by prlimit(2), which takes a capability and which some Pythons lack."""
    try:
        return int(read_file(f"/proc/{pid}/limits").split(b"Max file locks")[1].split()[0])
    except (OSError, ValueError, IndexError):
        return 0


def unexpected(error: BaseException) -> str:
    """One line about an exception that nothing was ready for. A shepherd has no log."""
    if isinstance(error, MemoryError):
        return "out of memory"
    place, trace = "", error.__traceback__
    while trace:
        name = trace.tb_frame.f_code.co_filename
        if name.startswith(__file__.removesuffix("node/shepherd/system.py")):
            place = f" at line {trace.tb_lineno} of {os.path.basename(name)}"
        trace = trace.tb_next
    text = " ".join(str(error).split())[:_MAX_ERROR_CHARS]
    return f"uemfs met an unexpected {type(error).__name__}{place}: {text}"


def read_file(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while more := os.read(descriptor, _READ_BYTES):
            content += more
        return content
    finally:
        os.close(descriptor)


def read_or_empty(path: str) -> bytes:
    """For the files of a process or a cgroup, which may have gone."""
    try:
        return read_file(path)
    except OSError:
        return b""


def write_file(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)

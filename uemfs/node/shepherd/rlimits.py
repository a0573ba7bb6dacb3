"""A job's soft resource limits, which hold for its programs and must not hold up our own work.

Limits belong to a whole process, and `posix_spawn` cannot set any. So a shepherd takes on those
that cannot hinder it, and they are inherited at no cost. For the others there has to be a fork.
"""

import os
import resource

from .order import Order, Rlimits
from .system import NOT_RUNNABLE, signal

RLIMIT_RTTIME = 15  # a Python that was built against an old glibc has no name for it

_ALL_BITS = (1 << 64) - 1  # infinity, as the kernel has it
# The least that a shepherd or a task engine needs. No other limit of theirs may be lowered.
_ENOUGH = {
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_MEMLOCK: 0,
    resource.RLIMIT_MSGQUEUE: 0,
    resource.RLIMIT_NICE: 0,
    resource.RLIMIT_RSS: 0,
    resource.RLIMIT_RTPRIO: 0,
    RLIMIT_RTTIME: 0,
    resource.RLIMIT_NOFILE: 128,
    resource.RLIMIT_STACK: 1 << 20,
}


def take_on_harmless(order: Order) -> None:
    """Apply the limits that cannot hinder a shepherd. The others stay in the order."""
    left = []
    for number, soft in order.rlimits:
        present = resource.getrlimit(number)[0] & _ALL_BITS
        may_need_all = number == resource.RLIMIT_NOFILE and (order.splices or order.scratch)
        if soft >= present or (soft >= _ENOUGH.get(number, present) and not may_need_all):
            impose(((number, soft),))
        else:
            left.append((number, soft))
    order.rlimits = tuple(left)


def impose(rlimits: Rlimits) -> None:
    """No hard limit is ever changed."""
    for number, soft in rlimits:
        hard = resource.getrlimit(number)[1]
        resource.setrlimit(number, (hard if soft >= hard & _ALL_BITS else soft, hard))


def spawn_limited(
    program: bytes,
    argv: list[bytes],
    environment: dict[bytes, bytes],
    outputs: tuple[int, int],
    rlimits: Rlimits,
) -> int:
    """Start a task in a process group of its own, as `posix_spawn` would but for the limits."""
    report, reporter = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGCONT))
    try:
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.setpgid(0, 0)
                os.dup2(outputs[0], 1)
                os.dup2(outputs[1], 2)
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
                impose(rlimits)
                os.execve(program, argv, environment)
            except OSError as error:
                os.write(reporter, b"%d" % (error.errno or 0))
            except MemoryError:
                os.write(2, b"uemfs: cannot start the task within its limits of memory\n")
            finally:
                os._exit(NOT_RUNNABLE)
    finally:
        os.close(reporter)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        failure = os.read(report, 16)
        os.close(report)
    if failure:
        os.waitpid(pid, 0)
        raise OSError(int(failure), os.strerror(int(failure)))
    return pid

"""The processes that work for a view from outside it. Each ends soon after the shepherd."""

import _socket
import fcntl
import os
import stat
import sys
import time

from ..order import Order
from . import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

PLACEHOLDER_MODE = stat.S_ISVTX | 0o444  # which no real file has

_BRIDGE = (sys.executable, "-I", "-m", "uemfs.mount.borrowed")
_LOCK_ATTEMPTS = 20
_LOCK_RETRY_S = 0.02


def start_bridge(order: Order, loan: str) -> _socket.socket:
    """It serves the FUSE device that is sent on the socket. It becomes the user by itself."""
    uid, gid, groups = order.credentials or (-1, -1, [])
    ids = [str(it) for it in (uid, gid, *groups)] if order.credentials else []
    argv = (*_BRIDGE, order.environment["UEM_ADDR"], loan, *ids)
    return _start(lambda: os.execv(argv[0], argv))


def start_janitor(order: Order) -> _socket.socket:
    """Once the socket closes, it removes the placeholders named on it that nobody else uses."""

    def clear() -> None:
        if order.credentials:
            uid, gid, groups = order.credentials
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
        for path in list(iter(lambda: os.read(0, 1 << 16), b"")):
            _remove(path)

    return _start(clear)


def is_placeholder(status: os.stat_result) -> bool:
    return stat.S_IMODE(status.st_mode) == PLACEHOLDER_MODE


def _remove(path: bytes) -> None:
    for _ in range(_LOCK_ATTEMPTS):  # the shepherd's own lock may outlast its socket by a moment
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(descriptor)
            if is_placeholder(status) and status.st_nlink:
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
            os.close(descriptor)
            return
        except BlockingIOError:
            os.close(descriptor)
            time.sleep(_LOCK_RETRY_S)
        except OSError:
            return


def _start(work: "Callable[[], object]") -> _socket.socket:
    """As an orphan, since a member ends when its shepherd has no child left."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    kernel.prctl(kernel.SUBREAPER, 0)
    try:
        if not (middle := os.fork()):
            try:
                if not os.fork():
                    os.dup2(theirs.fileno(), 0)
                    os.closerange(3, 2**31 - 1)
                    work()
            finally:
                os._exit(0)
        try:  # noqa: SIM105 (a shepherd has no contextlib)
            os.waitpid(middle, 0)
        except ChildProcessError:  # SIGCHLD is ignored, so it only waited
            pass
    finally:
        kernel.prctl(kernel.SUBREAPER, 1)
        theirs.close()
    return ours

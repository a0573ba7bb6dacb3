"""The two kinds of process that work for a namespace from outside it, and end after the shepherd.

A FUSE process serves one export mount. The cleaner removes the placeholders: empty files and
directories that were made on the node only to be mounted on.
"""

import _socket
import errno
import fcntl
import os
import resource
import stat
import sys
import time

from uemfs.export.namespace import syscalls
from uemfs.node.shepherd.order import Order
from uemfs.node.shepherd.system import RLIMIT_LOCKS, close_all_but, unexpected

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

PLACEHOLDER_MODE = stat.S_ISVTX | 0o444  # which no real file has

_FUSE_COMMAND = (sys.executable, "-I", "-m", "uemfs.export.fuse")
_READY = b"\0"
_FOUND, _MADE = b"0", b"1"  # in this order, since removing the second kind may wait
_HOLD_TIMEOUT_S = 3.0  # a cleaner needs its lock for a moment; any user may take it for longer
_REMOVE_TIMEOUT_S = 0.4  # the shepherd's own lock may outlast its socket
_LOCK_RETRY_S = 0.02


def start_fuse(order: Order, export: str) -> _socket.socket:
    """It serves the FUSE device that is sent on the socket. It becomes the user by itself."""
    uid, gid, groups = order.credentials or (-1, -1, [])
    ids = [str(it) for it in (uid, gid, *groups)] if order.credentials else []
    argv = (*_FUSE_COMMAND, order.environment["UEM_ADDR"], export, *ids)

    def run() -> None:
        os.dup2(0, 2)
        os.execv(argv[0], argv)

    return _start(run)


def await_fuse(fuse: _socket.socket) -> None:
    """If it ends before it is ready, the last line of its standard error is the cause."""
    said = b""
    while (more := fuse.recv(1 << 16)) != _READY:
        if not more:
            cause = said.strip().rpartition(b"\n")[2][:400].decode(errors="replace")
            raise OSError(errno.EIO, f"its file server did not start: {cause or 'it was killed'}")
        said += more


def start_cleaner(order: Order) -> _socket.socket:
    """Once the socket closes, it removes the placeholders named on it."""

    def clear() -> None:
        # Without the member's mark, so that it is spared when a dead shepherd's are killed.
        resource.setrlimit(RLIMIT_LOCKS, (resource.getrlimit(RLIMIT_LOCKS)[1],) * 2)
        if order.credentials:
            uid, gid, groups = order.credentials
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
        for note in sorted(iter(lambda: os.read(0, 1 << 16), b"")):
            _remove(note[1:], note.startswith(_MADE))

    return _start(clear)


def is_placeholder(status: os.stat_result) -> bool:
    return stat.S_IMODE(status.st_mode) == PLACEHOLDER_MODE


def hold_placeholder(cleaner: _socket.socket, path: str, descriptor: int, is_new: bool) -> None:
    """Removing it would undo every job's mount on it, so each holds a lock."""
    cleaner.send((_MADE if is_new else _FOUND) + os.fsencode(path))
    if not _lock(descriptor, fcntl.LOCK_SH, _HOLD_TIMEOUT_S):
        raise OSError(errno.EBUSY, "another program has locked its placeholder")


def _remove(path: bytes, is_ours: bool) -> None:
    """Its maker waits for the other jobs, whose users may have no right to remove it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return
    try:
        if is_ours and is_placeholder(os.fstat(descriptor)):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        elif not _lock(descriptor, fcntl.LOCK_EX, _REMOVE_TIMEOUT_S):
            return
        status = os.fstat(descriptor)
        if is_placeholder(status) and status.st_nlink:
            (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
    except OSError:
        return
    finally:
        os.close(descriptor)


def _lock(descriptor: int, kind: int, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(_LOCK_RETRY_S)


def _start(work: "Callable[[], object]") -> _socket.socket:
    """As an orphan, since a member ends when its shepherd has no child left."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    syscalls.prctl(syscalls.SUBREAPER, 0)
    try:
        if not (middle := os.fork()):
            try:
                if not os.fork():
                    os.dup2(theirs.fileno(), 0)
                    close_all_but([])
                    work()
            except Exception as error:
                os.write(2, os.fsencode(unexpected(error)))
            finally:
                os._exit(0)
        try:  # noqa: SIM105 (a shepherd has no contextlib)
            os.waitpid(middle, 0)
        except ChildProcessError:  # SIGCHLD is ignored, so it only waited
            pass
    finally:
        syscalls.prctl(syscalls.SUBREAPER, 1)
        theirs.close()
    return ours

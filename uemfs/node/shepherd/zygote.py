"""The zygote keeps one spare shepherd forked, so that no member waits for a fork.

The spare itself receives from the daemon: each message is a new shepherd's listening socket.
The zygote never learns of a job, so no job can stall it.
"""

import _socket
import gc
import os
import resource
import select
import sys

from .memory import give_up_protection
from .own_process import OwnProcess
from .serving import serve
from .system import become_subreaper, signal

_DESCRIPTOR_BYTES = 4
_FORK_RETRY_MS = 100
_DAEMON_GONE = b"."


def main(open_files: int) -> None:
    """Serve the daemon on standard input until it goes."""
    daemon = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)  # /dev/null
    _reset_inheritance(open_files)
    gc.disable()  # a collection would copy every page of a shepherd, which makes no cycles
    while True:
        taken, tell_taken = os.pipe()
        try:
            if os.fork() == 0:
                try:
                    os.close(taken)
                    os.setsid()
                    become_subreaper()
                    _wait_as_spare(daemon, tell_taken)
                except Exception:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)
        except OSError:  # out of processes or memory, for now
            hang_up = select.poll()
            hang_up.register(daemon, 0)
            if hang_up.poll(_FORK_RETRY_MS):
                return
        os.close(tell_taken)
        if os.read(taken, 1) == _DAEMON_GONE:
            return
        os.close(taken)


def _reset_inheritance(open_files: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(open_files, hard), hard))
    give_up_protection()
    # What a user sends to all their processes must not end a shepherd.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the shepherds
    sys.setswitchinterval(1.0)  # a shepherd's threads take turns at system calls


def _wait_as_spare(daemon: _socket.socket, tell_taken: int) -> None:
    process = OwnProcess()
    os.dup2(1, 2)  # the daemon's log must not be held open
    _, rights, _, _ = daemon.recvmsg(
        1, _socket.CMSG_SPACE(_DESCRIPTOR_BYTES), _socket.MSG_CMSG_CLOEXEC
    )
    if not rights:
        os.write(tell_taken, _DAEMON_GONE)
        return
    daemon.close()
    os.close(tell_taken)
    descriptor = int.from_bytes(rights[0][2], sys.byteorder)
    serve(_socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor), process)

"""The engine's first process: it forks the workers, and queues the tasks that the home sends."""

import _socket
import os
import select
from _collections import deque  # type: ignore[import-not-found]

from .. import wire
from ..order import Order
from ..programs import DEFAULT_PATH
from ..system import close_all_but, signal, unexpected, wakeup_pipe
from .output import SharedOutput
from .worker import MAX_MESSAGE_BYTES, SlotWorker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

_BROKEN = 70  # the exit status of an engine that cannot go on
_TERMINATED = 128 + signal.SIGTERM
_READ_BYTES = 1 << 16


def run(order: Order, descriptors: dict[int, int]) -> "NoReturn":
    """`descriptors` are those of input, output, errors and reports, as 0 to 3; see `wire` too."""
    _exit_after(lambda: _Dispatcher(order, descriptors).serve(), descriptors[wire.NOTICES])


class _Dispatcher:
    def __init__(self, order: Order, descriptors: dict[int, int]) -> None:
        close_all_but(list(descriptors.values()))  # the shepherd's are not for the user
        self._notices = descriptors[wire.NOTICES]
        os.putenv("PATH", order.environment.get("PATH", DEFAULT_PATH))
        self._input: int | None = descriptors[0]
        self._unfinished = b""
        self._backlog = deque()
        self._status = 0
        self._output = SharedOutput(order, descriptors)
        self._output.send([b'["ready",%d]\n' % len(order.slots)])
        kind = _socket.SOCK_SEQPACKET | _socket.SOCK_NONBLOCK
        self._sender, self._queue = _socket.socketpair(_socket.AF_UNIX, kind)
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGCHLD, signal.SIGTERM))
        for number in range(len(order.slots)):
            self._fork(order, number)

    def _fork(self, order: Order, number: int) -> None:
        def be_worker() -> None:
            self._sender.close()
            if cpus := order.slots[number]:
                os.sched_setaffinity(0, cpus)
            if SlotWorker(order, number, self._queue.fileno(), self._output).run():
                os._exit(_TERMINATED)

        if not os.fork():
            _exit_after(be_worker, self._notices)

    def serve(self) -> None:
        """Never returns: `_on_child` exits once the last worker has."""
        woken = wakeup_pipe()
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.signal(signal.SIGTERM, self._on_term)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGCHLD, signal.SIGTERM))
        while True:
            poll = select.poll()
            poll.register(woken, select.POLLIN)
            if self._input is not None:
                poll.register(self._input, select.POLLIN)
            if self._backlog:
                poll.register(self._sender, select.POLLOUT)
            for descriptor, _ in poll.poll():
                if descriptor == woken:
                    os.read(woken, 256)
                elif descriptor == self._input:
                    self._take(os.read(descriptor, _READ_BYTES))
            self._send_backlog()

    def _take(self, data: bytes) -> None:
        if not data:
            self._input = None
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(b"recall "):
                self._recall(int(line.split()[1]))
            else:
                self._backlog.append(line)

    def _send_backlog(self) -> None:
        try:
            while self._backlog:
                self._sender.send(self._backlog[0])
                self._backlog.popleft()
        except BlockingIOError:
            return
        if self._input is None:
            self._sender.close()

    def _recall(self, count: int) -> None:
        returned: list[bytes] = []
        while len(returned) < count:
            try:
                line = self._backlog.pop() if self._backlog else self._queue.recv(MAX_MESSAGE_BYTES)
            except BlockingIOError:
                break
            returned.append(b'["returned",%s]\n' % line.partition(b" ")[0])
        self._output.send([*returned, b'["recalled"]\n'])

    def _on_term(self, number: int, frame: object) -> None:
        first, self._status = not self._status, _TERMINATED
        if first:  # the workers may have been forked since it was sent
            os.killpg(0, signal.SIGTERM)

    def _on_child(self, number: int, frame: object) -> None:
        """It may interrupt itself, so only the kernel can say whether any worker is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if os.waitstatus_to_exitcode(child[1]) == _TERMINATED:  # ours may be on its way
                    self._on_term(number, frame)
                elif child[1]:
                    os._exit(_BROKEN)
        except ChildProcessError:
            os._exit(self._status)


def _exit_after(work: "Callable[[], None]", notices: int) -> "NoReturn":
    status = _BROKEN
    try:
        work()
        status = 0
    except Exception as error:
        os.write(notices, os.fsencode(f"fail its task engine broke: {unexpected(error)}\n"))
    finally:
        os._exit(status)

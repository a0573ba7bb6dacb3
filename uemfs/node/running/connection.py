"""The daemon's connection to one shepherd."""

import asyncio
import socket
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from uemfs.node.shepherd import wire
from uemfs.peer.concurrency import Changes

_RECEIVE_BYTES = 1 << 14


class ShepherdSocket:
    """It lasts for all the members that a shepherd serves."""

    def __init__(self, connection: socket.socket) -> None:
        self.listener: ShepherdConnection | None = None  # that of the present member
        self.is_closed = False
        self.unsent = bytearray()
        self._connection, self._received = connection, bytearray()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._on_readable)

    def write(self, data: bytes = b"") -> None:
        if self.is_closed:
            return
        waiting = bool(self.unsent)
        self.unsent += data
        try:
            del self.unsent[: self._connection.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the reader will notice
            self.unsent.clear()
        if self.unsent and not waiting:
            self._loop.add_writer(self._connection.fileno(), self.write)
        elif waiting and not self.unsent:
            self._loop.remove_writer(self._connection.fileno())

    def write_first(self, data: bytes, descriptors: Sequence[int]) -> None:
        """Nothing may be unsent. A shepherd that cannot take it at once is hung up on."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors)
        try:
            sent = self._connection.sendmsg([data], [rights], socket.MSG_NOSIGNAL)
        except (BlockingIOError, ConnectionError):
            self.close()
        else:
            if sent < len(data):
                self.write(data[sent:])

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._connection.fileno())
            if self.unsent:
                self._loop.remove_writer(self._connection.fileno())
            self._connection.close()
            if self.listener:
                self.listener.receive(wire.ENDED, None)

    def _on_readable(self) -> None:
        try:
            data = self._connection.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self._received += data
        for message in wire.take_messages(self._received):
            if self.listener:
                self.listener.receive(*message)
        if not data:
            self.close()


class ShepherdConnection:
    """For one member. It queues messages until it is connected.

    Its attributes are the shepherd's last status.
    """

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None  # of `blocked`; and after the exit
        self.answered = False
        self.started = False
        self.blocked = ""
        self.fed = 0
        self.input = wire.INPUT_READY
        self.ended = [False] * len(wire.STREAMS)
        self.killed = False
        self.earlier_cpu_s = 0.0  # of the members that the shepherd served before
        self.staying_pid = 0  # after the exit, that of a shepherd that waits for another member
        self.changes = Changes()  # a status has come, or the member stages files or has ended
        self.feeding = asyncio.Lock()
        self._question: list[Any] | None = None  # kept for a listener that comes later
        self._on_question: Callable[[list[Any]], object] | None = None
        self._socket: ShepherdSocket | None = None
        self._over: asyncio.Future[bytes | None] | None = None
        self._early = bytearray()  # sent before the shepherd answered; resent if it is replaced

    def send(self, *message: object) -> None:
        data = wire.encode(*message)
        if not self.answered:
            self._early += data
        if self._socket:
            self._socket.write(data)

    def listen(self, on_question: Callable[[list[Any]], object]) -> None:
        """For each question that the shepherd asks, including one that it has asked already."""
        self._on_question = on_question
        if self._question:
            on_question(self._question)

    async def next_status(self) -> None:
        await self.changes.next()

    async def run(self, connection: ShepherdSocket) -> bytes | None:
        """Return the packed exit record, or None if the shepherd went without sending one."""
        if connection.is_closed:
            return None
        self._over = asyncio.get_running_loop().create_future()
        self._socket, connection.listener = connection, self
        try:
            if self._early:
                connection.write(bytes(self._early))
            return await self._over
        finally:
            self._socket = self._over = connection.listener = None

    def give_up(self) -> None:
        """Have `run` raise TimeoutError."""
        if self._over and not self._over.done():
            self._over.set_exception(TimeoutError())

    def receive(self, kind: int, *words: Any) -> None:
        if not self._over or self._over.done():
            return
        if kind == wire.ENDED:
            self.staying_pid = words[1] if len(words) > 1 else 0
            self._over.set_result(words[0])
        elif kind == wire.EARLIER:
            (self.earlier_cpu_s,) = words
        elif kind == wire.ASK:
            self._question = list(words)
            if self._on_question:
                self._on_question(self._question)
        else:
            was_blocked = self.blocked
            self.started, self.blocked, self.fed, self.input, self.ended = words
            self.answered = True
            self._early.clear()
            self.changes.notify()
            if self.blocked != was_blocked:
                self.on_change()

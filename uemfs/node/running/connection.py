"""The daemon's connection to one shepherd."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from uemfs.node.shepherd import wire
from uemfs.peer.concurrency import Changes

_RECEIVE_BYTES = 1 << 14


class ShepherdConnection:
    """It queues messages until it is connected. Its attributes are the shepherd's last status."""

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None  # of `blocked`; and after the exit
        self.answered = False
        self.started = False
        self.blocked = ""
        self.fed = 0
        self.input = wire.INPUT_READY
        self.ended = [False] * len(wire.STREAMS)
        self.killed = False
        self.changes = Changes()  # a status has come, or the member stages files or has ended
        self.feeding = asyncio.Lock()
        self._question: list[Any] | None = None  # kept for a listener that comes later
        self._on_question: Callable[[list[Any]], object] | None = None
        self._loop = asyncio.get_running_loop()
        self._connection: socket.socket | None = None
        self._early = bytearray()  # sent before the shepherd answered; resent if it is replaced
        self._unsent = bytearray()
        self._received = bytearray()

    def send(self, *message: object) -> None:
        data = wire.encode(*message)
        if not self.answered:
            self._early += data
        if self._connection:
            self._write(self._connection, data)

    def listen(self, on_question: Callable[[list[Any]], object]) -> None:
        """For each question that the shepherd asks, including one that it has asked already."""
        self._on_question = on_question
        if self._question:
            on_question(self._question)

    async def next_status(self) -> None:
        await self.changes.next()

    async def run(self, connection: socket.socket, opening: bytes = b"") -> bytes | None:
        """Return the packed exit record, or None if the shepherd went without sending one."""
        over: asyncio.Future[bytes | None] = self._loop.create_future()
        descriptor = connection.fileno()
        self._connection = connection
        self._loop.add_reader(descriptor, self._on_readable, connection, over)
        try:
            self._write(connection, opening + self._early)
            return await over
        finally:
            self._connection = None
            self._loop.remove_reader(descriptor)
            if self._unsent:
                self._loop.remove_writer(descriptor)
                self._unsent.clear()

    def _write(self, connection: socket.socket, data: bytes = b"") -> None:
        waiting = bool(self._unsent)
        self._unsent += data
        try:
            del self._unsent[: connection.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:  # the reader will notice
            self._unsent.clear()
        if self._unsent and not waiting:
            self._loop.add_writer(connection.fileno(), self._write, connection)
        elif waiting and not self._unsent:
            self._loop.remove_writer(connection.fileno())

    def _on_readable(self, connection: socket.socket, over: asyncio.Future[bytes | None]) -> None:
        if over.done():
            return
        try:
            data = connection.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            over.set_result(None)
        self._received += data
        for kind, *words in wire.take_messages(self._received):
            if kind == wire.ENDED:
                over.set_result(words[0])
                return
            if kind == wire.ASK:
                self._question = words
                if self._on_question:
                    self._on_question(words)
                continue
            was_blocked = self.blocked
            self.started, self.blocked, self.fed, self.input, self.ended = words
            self.answered = True
            self._early.clear()
            self.changes.notify()
            if self.blocked != was_blocked:
                self.on_change()

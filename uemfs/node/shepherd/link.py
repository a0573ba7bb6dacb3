"""A shepherd's connection to its daemon, which may go, and come back as another process."""

import _socket

from . import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RECEIVE_BYTES = 1 << 16
_RIGHTS_BYTES = _socket.CMSG_SPACE(4 * (1 + len(wire.STREAMS)))


class DaemonConnection:
    def __init__(self, listener: _socket.socket) -> None:
        self.listener = listener
        self.connection: _socket.socket | None = None
        self.unsent = b""
        self._received = bytearray()
        self._accepted = 0

    @property
    def is_adopted(self) -> bool:
        return self._accepted > 1

    def accept(self) -> None:
        self._hang_up()
        descriptor, _ = self.listener._accept()  # type: ignore[attr-defined]
        self.connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor)
        self._accepted += 1

    def await_start(self) -> "tuple[list[tuple[Any, ...]], list[int]]":
        """`START` and any messages after it, and its descriptors. None if the daemon hangs up.

        What comes before it was sent to the last member as that ended.
        """
        descriptors: list[int] = []
        while self.connection:
            try:
                data, rights, _, _ = self.connection.recvmsg(
                    _RECEIVE_BYTES, _RIGHTS_BYTES, _socket.MSG_CMSG_CLOEXEC
                )
            except ConnectionError:
                break
            if not data:
                break
            if rights:
                descriptors += memoryview(rights[0][2]).cast("i")
            self._received += data
            messages = wire.take_messages(self._received)
            for place, message in enumerate(messages):
                if message[0] == wire.START:
                    return messages[place:], descriptors
        return [], []

    def receive(self) -> "list[tuple[Any, ...]]":
        try:
            data = self.connection.recv(_RECEIVE_BYTES) if self.connection else b""
        except ConnectionError:
            data = b""
        if not data:
            self._hang_up()
        self._received += data
        return wire.take_messages(self._received)

    def send(self, data: bytes = b"") -> None:
        """Never waits: a daemon that is stopped must not keep a time limit from working."""
        if self.connection:
            self.unsent += data
            try:
                self.unsent = self.unsent[self.connection.send(self.unsent, _socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                return
            except ConnectionError:  # what it sent before it went is still to be read
                self.unsent = b""

    def _hang_up(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
        self.unsent = b""
        self._received.clear()

"""A Unix socket between the caller and a worker on its own host, in place of the job's streams.

Every worker offers one, on its standard output. A caller on another host finds nobody there.
The name is abstract, and so open to all users: each end checks the other's uid, and the caller
also proves that it has read the offer.
"""

import os
import select
import socket
import struct
from contextlib import ExitStack, suppress

OFFER = b"\0uemfs worker offers\0"  # the socket's name and a secret follow

_RANDOM_BYTES = 16  # of each of those
_CREDENTIALS = struct.Struct("=4xI4x")  # pid, uid, gid
_WELCOME = b"+"


class CallerListener:
    """The worker's end."""

    def __init__(self) -> None:
        name, self._secret = os.urandom(_RANDOM_BYTES), os.urandom(_RANDOM_BYTES)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(_address(name))
        self._socket.listen()
        self.offer = OFFER + name + self._secret

    def accept(self, otherwise: int) -> int | None:
        """The caller's connection, or None if something comes on that descriptor first."""
        with self._socket:
            while otherwise not in select.select([self._socket.fileno(), otherwise], [], [])[0]:
                with suppress(OSError), self._socket.accept()[0] as caller:
                    caller.setblocking(True)
                    if _is_own(caller) and caller.recv(_RANDOM_BYTES) == self._secret:
                        caller.sendall(_WELCOME)
                        return caller.detach()
        return None


def connect(offer: bytes) -> socket.socket | None:
    """`offer` is what followed OFFER. None if that worker cannot be reached so."""
    name, secret = offer[:_RANDOM_BYTES], offer[_RANDOM_BYTES:]
    with suppress(OSError), ExitStack() as unless_welcome:
        worker = unless_welcome.enter_context(socket.socket(socket.AF_UNIX))
        worker.setblocking(False)  # a listener that never accepts must not hold us
        worker.connect(_address(name))
        worker.setblocking(True)
        if _is_own(worker):
            worker.sendall(secret, socket.MSG_NOSIGNAL)
            if worker.recv(1) == _WELCOME:
                unless_welcome.pop_all()
                return worker
    return None


def _address(name: bytes) -> str:
    return f"\0uemfs-worker-{name.hex()}"


def _is_own(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[0] == os.geteuid())

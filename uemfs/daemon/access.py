"""Who is at the other end of a connection, and as whom they may use the tree."""

import asyncio
import errno
import os
import socket
import struct
from collections import Counter

from uemfs.ninep.files import Attach, Mount
from uemfs.peer.identity import EVERYONE, Identity, user_name
from uemfs.peer.requests import NOBODY, Caller
from uemfs.peer.tls import Credentials
from uemfs.tree.root import Tree
from uemfs.tree.visit import Host, Visit

MAX_CONNECTIONS_PER_USER = 1024

_PEER_CREDENTIALS = struct.Struct("iII")
_UNNAMED = ("", "nobody", "none")  # what other 9P clients send when they were told no user


class Gate:
    def __init__(self, host: Host, me: Identity, credentials: Credentials | None) -> None:
        """`me.users` are those whom this daemon serves."""
        self.host, self.me, self.credentials = host, me, credentials
        self.connections: Counter[str] = Counter()

    def accept(self, transport: asyncio.Transport) -> "Connection":
        tls = transport.get_extra_info("ssl_object")
        connection = self._certified(tls) if tls else self._local(transport)
        name = connection.identity.name
        if self.connections[name] >= MAX_CONNECTIONS_PER_USER:
            raise OSError(
                errno.EDQUOT, f"{name} has {MAX_CONNECTIONS_PER_USER} connections here; close some"
            )
        self.connections[name] += 1
        return connection

    def _certified(self, tls: object) -> "Connection":
        assert self.credentials
        return Connection(self, self.credentials.identify(tls), tls)  # type: ignore[arg-type]

    def _local(self, transport: asyncio.Transport) -> "Connection":
        packed = transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
        )
        _, uid, _ = _PEER_CREDENTIALS.unpack(packed)
        name = user_name(uid)
        if uid == 0:
            return Connection(self, Identity(name, "admin", (name, EVERYONE)))
        return Connection(self, Identity(name, "admin" if uid == os.geteuid() else "user", (name,)))


class Connection:
    def __init__(self, gate: Gate, identity: Identity, tls: object = None) -> None:
        self.identity, self._gate, self._tls = identity, gate, tls

    def attach(self, request: Attach) -> Mount:
        gate, identity = self._gate, self.identity
        user = self._user_for(request)
        caller = (
            Caller(user, identity.role == "admin" and user == identity.name) if user else NOBODY
        )
        if user and not caller.admin and not gate.me.covers(user):
            served = ", ".join(gate.me.users).replace(EVERYONE, "users other than root")
            raise OSError(
                errno.EACCES,
                f"{gate.me.name} serves only {served}; `uem up` starts your own cluster",
            )
        return Tree(Visit(gate.host, caller, identity if self._tls else None))

    def malformed(self, error: OSError) -> None:
        self._gate.host.errors.note(self.identity.name, "send a 9P message", (), error)

    def disconnected(self) -> None:
        connections, name = self._gate.connections, self.identity.name
        connections[name] -= 1
        if not connections[name]:
            del connections[name]

    def has_lapsed(self) -> bool:
        """Whether its certificate has expired or been revoked since it connected."""
        try:
            if self._tls and self._gate.credentials:
                self._gate.credentials.identify(self._tls)  # type: ignore[arg-type]
        except OSError:
            return True
        return False

    def _user_for(self, request: Attach) -> str:
        """Other clients send names that their users never chose, so theirs are only wishes."""
        identity = self.identity
        own = "" if identity.is_server else identity.name
        wanted = request.uname
        if not request.native and wanted in _UNNAMED:
            wanted = ""
        if request.uid is not None and not self._tls and identity.covers(EVERYONE):
            wanted = user_name(request.uid)
        if not wanted or identity.covers(wanted):
            return wanted or own
        if request.native:
            cause = f"{identity.name} may not act as {wanted}"
            raise OSError(errno.EACCES, f"{cause}; that needs a certificate whose --users has it")
        return own

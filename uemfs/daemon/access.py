"""Who is at the other end of a connection, and as whom they may use the tree."""

import asyncio
import errno
import math
import os
import pwd
import socket
import ssl
import struct
from collections import Counter, deque
from dataclasses import replace
from functools import partial

from uemfs.client.own_job import job_of
from uemfs.daemon.certificate import CertificateWatch
from uemfs.ninep.files import Attach, Mount
from uemfs.peer.concurrency import TaskSet, quietly
from uemfs.peer.identity import EVERYONE, Identity, user_name
from uemfs.peer.lookups import Lookups
from uemfs.peer.requests import NOBODY, Caller
from uemfs.peer.tls import Expired
from uemfs.tree.errors import KEPT_ERRORS
from uemfs.tree.root import Tree
from uemfs.tree.user_session import LocalServer, UserSession

MAX_CONNECTIONS_PER_USER = 1024

_PEER_CREDENTIALS = struct.Struct("iII")
_NOBODY_IDS = 65534, 65534
_UNNAMED = ("", "nobody", "none")  # what other 9P clients send when they were told no user


class Authenticator:
    def __init__(
        self, host: LocalServer, me: Identity, certificates: CertificateWatch | None
    ) -> None:
        """`me.users` are those whom this daemon serves."""
        self.host, self.me, self.certificates = host, me, certificates
        self.connections: Counter[str | int] = Counter()  # by certificate's name, or by uid
        self.names, self.ids = Lookups(user_name, math.inf), Lookups(_ids_of, math.inf)
        self.tasks = TaskSet()

    def accept(self, transport: asyncio.Transport) -> "AuthenticatedClient":
        tls = transport.get_extra_info("ssl_object")
        pid, peer = (0, self._certified(tls)) if tls else _peer_pid_and_uid(transport)
        connection = AuthenticatedClient(self, peer, tls, pid)
        if self.connections[connection.key] >= MAX_CONNECTIONS_PER_USER:
            raise OSError(
                errno.EDQUOT, f"you have {MAX_CONNECTIONS_PER_USER} connections here; close some"
            )
        self.connections[connection.key] += 1
        return connection

    def _certified(self, tls: ssl.SSLObject) -> Identity:
        assert self.certificates
        return self.certificates.identify(tls)


class AuthenticatedClient:
    def __init__(
        self, auth: Authenticator, peer: Identity | int, tls: ssl.SSLObject | None, pid: int
    ) -> None:
        """`peer` is what its certificate says, or its uid."""
        self.key = peer if isinstance(peer, int) else peer.name + peer.path
        self._peer, self._auth, self._tls, self._pid = peer, auth, tls, pid
        self._errors: deque[OSError] = deque(maxlen=KEPT_ERRORS)

    async def attach(self, request: Attach) -> Mount:
        auth, identity = self._auth, await self._identity()
        user = await self._user_for(request, identity)
        is_admin = identity.role == "admin" and user == identity.name
        caller = Caller(user, is_admin) if user else NOBODY
        if user and not caller.admin and not auth.me.covers(user):
            served = ", ".join(auth.me.users).replace(EVERYONE, "users other than root")
            raise OSError(
                errno.EACCES,
                f"{auth.me.name} serves only {served}; `uem up` starts your own cluster",
            )
        ids = _NOBODY_IDS if request.native else await auth.ids.find(user)  # ours never look
        session = UserSession(auth.host, caller, identity if self._tls else None, self._has_expired)
        if not self._tls:
            session = replace(session, own_job=partial(asyncio.to_thread, job_of, self._pid))
        return Tree(session, ids)

    def malformed(self, error: OSError) -> None:
        if not self._errors:
            self._auth.tasks.start(quietly(self._note_errors()))
        self._errors.append(error)

    def disconnected(self) -> None:
        connections = self._auth.connections
        connections[self.key] -= 1
        if not connections[self.key]:
            del connections[self.key]

    def has_lapsed(self) -> bool:
        """Whether its certificate has expired or been revoked since it connected."""
        return self._fault() is not None

    def _has_expired(self) -> bool:
        return isinstance(self._fault(), Expired)

    def _fault(self) -> OSError | None:
        try:
            if self._tls and self._auth.certificates:
                self._auth.certificates.identify(self._tls)
        except OSError as error:
            return error
        return None

    async def _identity(self) -> Identity:
        if isinstance(uid := self._peer, Identity):
            return uid
        name = await self._auth.names.find(uid)
        if uid == 0:
            return Identity(name, "admin", (name, EVERYONE))
        return Identity(name, "admin" if uid == os.geteuid() else "user", (name,))

    async def _note_errors(self) -> None:
        identity = await self._identity()
        key = identity.name + identity.path
        while self._errors:
            self._auth.host.errors.note(key, "send a 9P message", (), self._errors.popleft())

    async def _user_for(self, request: Attach, identity: Identity) -> str:
        """Other clients send names that their users never chose, so theirs are only hints."""
        own = "" if identity.is_server else identity.name
        wanted = request.uname
        if not request.native and wanted in _UNNAMED:
            wanted = ""
        if request.uid is not None and not self._tls and identity.covers(EVERYONE):
            wanted = await self._auth.names.find(request.uid)
        if not wanted or identity.covers(wanted):
            return wanted or own
        if request.native:
            cause = f"{identity.name} may not act as {wanted}"
            raise OSError(errno.EACCES, f"{cause}; that needs a certificate whose --users has it")
        return own


def _peer_pid_and_uid(transport: asyncio.Transport) -> tuple[int, int]:
    packed = transport.get_extra_info("socket").getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
    )
    pid, uid, _ = _PEER_CREDENTIALS.unpack(packed)
    return pid, uid


def _ids_of(user: str) -> tuple[int, int]:
    try:
        account = pwd.getpwnam(user)
    except (KeyError, ValueError):
        return _NOBODY_IDS
    return account.pw_uid, account.pw_gid

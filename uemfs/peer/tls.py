"""Mutual TLS from one file, which holds a key, its certificate and the authority's.

A certificate's common name is its holder's name. The rest of the identity is in URIs among its
alternative names: `uemfs:format:1`, `uemfs:role:ROLE` and one `uemfs:user:NAME` per user.
"""

import errno
import hashlib
import os
import re
import ssl
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, cast, get_args
from urllib.parse import quote, unquote
from weakref import WeakKeyDictionary

from uemfs.peer.identity import Identity, Role

FORMAT = 1
REVOCATIONS_FILE = "revoked.pem"

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
_MAX_FILE_CHARS = 1 << 20
_FINGERPRINT_DIGITS = 12
_HANDSHAKE_ROUNDS = 3  # hello, the client's certificate, and one to spare


class _Certificate(NamedTuple):
    identity: Identity
    serial: int
    expires: float


class Credentials:
    """A holder's certificate file. Raises OSError if it is missing, wrong, expired or revoked."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._list_path = os.path.join(os.path.dirname(self.path), REVOCATIONS_FILE)
        self._list_version: tuple[int, ...] | None = None
        self._revoked: set[int] = set()
        # Decoding is slow, and a registry checks every connection again and again.
        self._shown: WeakKeyDictionary[object, _Certificate] = WeakKeyDictionary()
        try:
            self._authority = _read_authority(self.path)
            own = self._own_certificate()
        except ssl.SSLCertVerificationError as error:
            raise OSError(
                errno.EACCES,
                f"{self.path} cannot be used: {error.verify_message};"
                " check this host's clock, or ask for a new one from `uem cert`",
            ) from None
        except (ssl.SSLError, ValueError):
            raise OSError(
                errno.EINVAL,
                f"{self.path} does not hold a key, its certificate and the authority's;"
                " use a file that `uem cert node`, `registry`, `admin` or `user` issued",
            ) from None
        self.cluster = fingerprint(self._authority)
        self.identity = self._check(_decoded(own))
        self.expires = _decoded(own).expires

    def server_context(self) -> ssl.SSLContext:
        if not self.identity.is_server:
            raise OSError(
                errno.EACCES,
                f"{self.path} is the certificate of the {self.identity.role} {self.identity.name};"
                " a daemon needs one from `uem cert node` or `uem cert registry`",
            )
        return self._context(ssl.PROTOCOL_TLS_SERVER)

    def client_context(self) -> ssl.SSLContext:
        """Accepts this cluster's nodes and registries, whatever their host names."""
        return self._context(ssl.PROTOCOL_TLS_CLIENT)

    def identify(self, connection: ssl.SSLObject | ssl.SSLSocket) -> Identity:
        """Who is at the other end. Call it again to notice an expiry or a revocation."""
        if connection not in self._shown:
            self._shown[connection] = _decoded(connection.getpeercert())
        return self._check(self._shown[connection])

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(self.path, password="")  # never prompt
        context.load_verify_locations(cadata=self._authority)
        if protocol == ssl.PROTOCOL_TLS_SERVER:
            context.num_tickets = 0  # each connection shows its certificate afresh
        return context

    def _own_certificate(self) -> Any:
        """Shake hands with ourselves: `ssl` decodes and checks only a peer's certificate."""
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        trusting = self.client_context()
        trusting.verify_mode = ssl.CERT_NONE
        client = trusting.wrap_bio(down, up)
        server = self._context(ssl.PROTOCOL_TLS_SERVER).wrap_bio(up, down, server_side=True)
        for side in (client, server) * _HANDSHAKE_ROUNDS:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return server.getpeercert()

    def _check(self, certificate: _Certificate) -> Identity:
        identity, serial, expires = certificate
        if expires < time.time():
            fault = f"expired on {time.strftime('%b %d %H:%M:%S %Y GMT', time.gmtime(expires))}"
        elif serial in self._revoked_serials():
            fault = "has been revoked"
        else:
            return identity
        raise OSError(
            errno.EACCES,
            f"the certificate of the {identity.role} {identity.name} {fault};"
            " ask for a new one from `uem cert`",
        )

    def _revoked_serials(self) -> set[int]:
        """All that any list has named, so that an old or deleted list lets nobody back in."""
        try:
            stat = os.stat(self._list_path)
        except FileNotFoundError:
            return self._revoked
        version = (stat.st_ino, stat.st_size, stat.st_ctime_ns)
        if version != self._list_version:
            # Slow to import, and needed only by a cluster that has revoked something.
            from uemfs.peer import revocations

            self._revoked.update(revocations.read(self._list_path, self._authority))
            self._list_version = version
        return self._revoked


def fingerprint(authority_der: bytes) -> str:
    """The short name of an authority, and so of its cluster."""
    return hashlib.sha256(authority_der).hexdigest()[:_FINGERPRINT_DIGITS]


def uris_of(identity: Identity) -> list[str]:
    users = (f"uemfs:user:{quote(user, safe='*')}" for user in identity.users)
    return [f"uemfs:format:{FORMAT}", f"uemfs:role:{identity.role}", *users]


def identity_from(name: str, uris: Iterable[str]) -> Identity:
    claims: dict[str, list[str]] = {}
    for uri in uris:
        key, _, value = uri.removeprefix("uemfs:").partition(":")
        claims.setdefault(key, []).append(unquote(value))
    role = " ".join(claims.get("role", ()))
    if claims.get("format") != [str(FORMAT)] or role not in get_args(Role):
        raise OSError(
            errno.EACCES,
            f"the certificate of {name!r} is not of format {FORMAT};"
            " upgrade uemfs here, or have it issued by this version of `uem cert`",
        )
    return Identity(name, cast(Role, role), tuple(claims.get("user", ())))


def _decoded(certificate: Any) -> _Certificate:
    if not certificate:
        raise OSError(errno.EACCES, "the other end showed no certificate")
    subject = dict(pair for names in certificate["subject"] for pair in names)
    uris = (value for kind, value in certificate.get("subjectAltName", ()) if kind == "URI")
    return _Certificate(
        identity_from(subject.get("commonName", ""), uris),
        int(certificate["serialNumber"], 16),
        ssl.cert_time_to_seconds(certificate["notAfter"]),
    )


def _read_authority(path: str) -> bytes:
    try:
        with open(path, encoding="latin-1") as file:
            mode, text = os.fstat(file.fileno()).st_mode, file.read(_MAX_FILE_CHARS)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot read the certificate {path}: {error.strerror};"
            " `uem cert` issues one, and UEM_CERT or a daemon's `certificate` names it",
        ) from None
    _, authority = _CERTIFICATE.findall(text)
    if mode & 0o007:
        raise OSError(
            errno.EACCES, f"{path} holds a secret key but is open to all; run `chmod 600` on it"
        )
    return ssl.PEM_cert_to_DER_cert(authority)

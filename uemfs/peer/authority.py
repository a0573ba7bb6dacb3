"""A cluster's certificate authority, which lives in one directory.

`authority.pem` is its key and certificate, `issued/` has a public copy of all that it has signed,
and `revoked.pem` is the revocation list.
"""

import errno
import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self, cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from uemfs.model.expiry import WARNING_S
from uemfs.model.names import server_name
from uemfs.peer import revocations, tls
from uemfs.peer.identity import EVERYONE, Identity, Role

AUTHORITY_FILE = "authority.pem"
AUTHORITY_DAYS = 3650
HOLDER_DAYS = 365

_LOCK_FILE = ".lock"
_CLOCK_SKEW = timedelta(hours=1)
_SERIAL_BITS = 63
_USER_NAME = re.compile(r"[^\s/:,*\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_MAX_NAME_BYTES = 64  # X.509's limit on a common name


class Issued(NamedTuple):
    serial: int
    identity: Identity
    expires: datetime
    revoked: bool
    begins: datetime


def holder(role: Role, name: str, users: Sequence[str] | None = None) -> Identity:
    """An identity with its role's usual scope, unless `users` gives another."""
    is_server = role in ("node", "registry")
    try:
        name = server_name(name) if is_server else _user_name(name)
        scope = [user if user == EVERYONE else _user_name(user) for user in users or ()]
        if role == "user" and set(scope) - {name}:
            raise ValueError("a user acts for nobody else; a shared mount takes an admin")
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None
    scope = (scope or [EVERYONE]) if is_server else [name, *scope]
    return Identity(name, role, tuple(dict.fromkeys(scope)))


class Authority:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.revocations = directory / tls.REVOCATIONS_FILE
        self.path = directory / AUTHORITY_FILE
        try:
            text = self.path.read_bytes()
            self._certificate = x509.load_pem_x509_certificate(text)
            key = serialization.load_pem_private_key(text, password=None)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot read the authority {self.path}: {error.strerror};"
                " name its directory with --dir, or make one with `uem cert init`",
            ) from None
        except (ValueError, TypeError):
            raise OSError(errno.EINVAL, f"{self.path} is damaged; restore a copy") from None
        self._key = cast(ec.EllipticCurvePrivateKey, key)
        self._der = self._certificate.public_bytes(Encoding.DER)
        self.cluster = tls.cluster_of(text.decode("latin-1"), self._der)
        self.expires = self._certificate.not_valid_after_utc

    @classmethod
    def create(cls, directory: Path, days: float = AUTHORITY_DAYS) -> Self:
        """Make a new authority. An existing one is EEXIST."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = f"uemfs authority {secrets.token_hex(4)}"
        certificate = _self_signed(name, key, days)
        _write(directory / AUTHORITY_FILE, _pem(key, certificate), 0o600, replace=False)
        return cls(directory)

    def renew(self, days: float = AUTHORITY_DAYS) -> Self:
        """The same key and name for longer, so that old and new holders accept each other."""
        [name] = self._certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        certificate = _self_signed(str(name.value), self._key, days)
        text = _pem(self._key, certificate) + tls.CLUSTER_LINE.format(self.cluster).encode()
        _write(self.path, text, 0o600, replace=True)
        return type(self)(self.directory)

    def last_issued(self, identity: Identity, path: Path | None = None) -> Identity | None:
        """That holder, with the scope of the file that a renewal replaces, or else its latest."""
        for file in filter(None, (path, self.path_for(identity))):
            with suppress(OSError):
                if (found := _read_record(file).identity)[:2] == identity[:2]:
                    return found
        records = (_read_record(path) for path in self.directory.glob("issued/*.pem"))
        own = [record for record in records if record.identity[:2] == identity[:2]]
        # The dates in a certificate have only whole seconds.
        own.sort(key=lambda it: (it.begins, self._record(it.serial).stat().st_mtime_ns))
        return own[-1].identity if own else None

    def path_for(self, identity: Identity) -> Path:
        return self.directory / f"{identity.role}-{identity.name}.pem"

    def issue(
        self,
        identity: Identity,
        path: Path | None = None,
        days: float = HOLDER_DAYS,
        replace: bool = False,
    ) -> Path:
        """Write the holder's one file, by default as ROLE-NAME.pem beside the authority."""
        path = path or self.path_for(identity)
        if path.name in (AUTHORITY_FILE, tls.REVOCATIONS_FILE):
            raise OSError(errno.EINVAL, f"the name {path.name} is an authority's; choose another")
        serial, text = self.mint(identity, days)
        try:
            _write(path, text, 0o600, replace)
        except OSError:
            self._record(serial).unlink()
            raise
        return path

    def mint(self, identity: Identity, days: float = HOLDER_DAYS) -> tuple[int, bytes]:
        """The serial number, and what the holder's file is to hold. The key is kept nowhere."""
        now, last = datetime.now(UTC), self.expires
        if last < now:
            raise OSError(errno.EACCES, self.warning())
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH]
        if identity.is_server:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        names = map(x509.UniformResourceIdentifier, tls.uris_of(identity))
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _draft(identity.name, key, min(now + timedelta(days), last), is_authority=False)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(signer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        # The record comes first, so that no certificate exists that cannot be revoked.
        serial = certificate.serial_number
        _write(self._record(serial), certificate.public_bytes(Encoding.PEM), 0o644, replace=False)
        is_renewed = self.cluster != tls.cluster_of("", self._der)
        name = tls.CLUSTER_LINE.format(self.cluster) if is_renewed else ""
        return serial, _pem(key, certificate, self._certificate) + name.encode()

    def warning(self) -> str:
        """What to say if it has expired or soon will; empty if not."""
        left_s = (self.expires - datetime.now(UTC)).total_seconds()
        if left_s > WARNING_S:
            return ""
        return (
            f"the authority {self.path} {'will expire' if left_s > 0 else 'expired'} on"
            f" {self.expires:%Y-%m-%d}, and no certificate outlasts it;"
            " renew it with `uem cert init --renew`, and then each certificate"
        )

    def issued(self) -> list[Issued]:
        revoked = self._revoked()
        records = (_read_record(path) for path in self.directory.glob("issued/*.pem"))
        found = (record._replace(revoked=record.serial in revoked) for record in records)
        return sorted(found, key=lambda record: (record.identity, record.expires))

    def revoke(self, serials: Iterable[int]) -> None:
        with (self.directory / _LOCK_FILE).open("ab") as lock:  # NFS locks only what is written
            fcntl.flock(lock, fcntl.LOCK_EX)
            revoked = dict.fromkeys(serials, datetime.now(UTC)) | self._revoked()
            listing = revocations.sign(revoked, self._certificate, self._key)
            _write(self.revocations, listing, 0o644, replace=True)

    def _record(self, serial: int) -> Path:
        return self.directory / "issued" / f"{serial:016x}.pem"

    def _revoked(self) -> dict[int, datetime]:
        return revocations.read(self.revocations, self._der) if self.revocations.exists() else {}


def _user_name(text: str) -> str:
    if not _USER_NAME.fullmatch(text) or len(text.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"{text!r} cannot be a user's name; give it as `id -un` prints it")
    return text


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _self_signed(name: str, key: ec.EllipticCurvePrivateKey, days: float) -> x509.Certificate:
    draft = _draft(name, key, datetime.now(UTC) + timedelta(days), is_authority=True)
    return draft.issuer_name(_subject(name)).sign(key, hashes.SHA256())


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, expires: datetime, is_authority: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(is_authority, path_length=0 if is_authority else None)
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key.public_key())
        .serial_number(secrets.randbits(_SERIAL_BITS) | 1)
        .not_valid_before(min(datetime.now(UTC), expires) - _CLOCK_SKEW)
        .not_valid_after(expires)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _pem(key: ec.EllipticCurvePrivateKey, *certificates: x509.Certificate) -> bytes:
    secret = key.private_bytes(
        Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return secret + b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)


def _read_record(path: Path) -> Issued:
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        [name] = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        raise OSError(errno.EINVAL, f"{path} is damaged; restore or remove it") from None
    uris = names.get_values_for_type(x509.UniformResourceIdentifier)
    identity = tls.identity_from(str(name.value), uris)
    begins, expires = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return Issued(certificate.serial_number, identity, expires, False, begins)


def _write(path: Path, data: bytes, mode: int, replace: bool) -> None:
    """The file appears whole or not at all."""
    try:
        if not os.path.lexists(path.parent):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
            draft = Path(scratch, path.name)
            with draft.open("wb") as file:
                os.fchmod(file.fileno(), mode)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(draft, path)
    except FileExistsError:
        raise OSError(
            errno.EEXIST, f"{path} exists and was left as it is; move it away or choose another"
        ) from None
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None

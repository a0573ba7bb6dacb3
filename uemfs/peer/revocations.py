"""The list of revoked certificates: an X.509 CRL that the authority signs."""

import errno
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def read(path: str | Path, authority_der: bytes) -> dict[int, datetime]:
    """When each serial number was revoked. A list that cannot be trusted is EACCES."""
    key = x509.load_der_x509_certificate(authority_der).public_key()
    try:
        listing = x509.load_pem_x509_crl(Path(path).read_bytes())
        if listing.is_signature_valid(cast(ec.EllipticCurvePublicKey, key)):
            return {entry.serial_number: entry.revocation_date_utc for entry in listing}
        fault = "is not signed by this cluster's authority"
    except (ValueError, x509.InvalidVersion):
        fault = "is damaged"
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    raise OSError(
        errno.EACCES,
        f"the revocation list {path} {fault}, so no certificate is accepted;"
        " replace it with a good copy",
    )


def sign(
    revoked: Mapping[int, datetime], authority: x509.Certificate, key: ec.EllipticCurvePrivateKey
) -> bytes:
    entries = [x509.RevokedCertificateBuilder(*entry).build() for entry in revoked.items()]
    builder = (
        x509.CertificateRevocationListBuilder(revoked_certificates=entries)
        .issuer_name(authority.subject)
        .last_update(datetime.now(UTC))
        .next_update(authority.not_valid_after_utc)
        .add_extension(x509.CRLNumber(len(entries)), critical=False)
    )
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

"""A bundle: the folder that holds one party's key, its certificate and the CA's."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import NameOID

from fedsieve.common.errors import InputError

AUTHORITY, CERTIFICATE, KEY, REVOKED = "ca.pem", "cert.pem", "key.pem", "revoked.pem"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        folder = Path(folder)
        try:
            bundle = cls(
                folder, *((folder / n).read_bytes() for n in (AUTHORITY, CERTIFICATE, KEY))
            )
            x509.load_pem_x509_certificate(bundle.authority)
            public_key = x509.load_pem_x509_certificate(bundle.certificate).public_key()
            if load_pem_private_key(bundle.key, None).public_key() != public_key:
                raise ValueError(f"{KEY} does not belong to {CERTIFICATE}")
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"no usable certificate in {folder}: {error}. `fedsieve certs` makes a bundle."
            ) from error
        return bundle

    @property
    def name(self) -> str:
        return name_in(x509.load_pem_x509_certificate(self.certificate))

    def problem(self) -> str | None:
        """Why the other side will refuse this bundle, if that can be seen from here."""
        certificate = x509.load_pem_x509_certificate(self.certificate)
        try:
            certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(self.authority))
        except (ValueError, InvalidSignature):
            return "its certificate was issued by another CA"
        return expiry_problem(certificate)


def name_in(certificate: x509.Certificate) -> str:
    return str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)


def expiry_problem(certificate: x509.Certificate) -> str | None:
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"its certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return "its certificate is not valid yet: check this machine's clock"
    return None

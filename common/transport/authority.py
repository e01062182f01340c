"""A federation's certificate authority, kept in one folder.

ca/              the CA's key and a copy of all it issued: keep it off every party's machine
server/          the server's bundle, with the revocation list
clients/NAME/    one bundle per client
"""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsieve.common.errors import InputError
from fedsieve.common.storage.files import write_atomically
from fedsieve.common.transport.certificates import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    REVOKED,
    Bundle,
    name_in,
)

LOOPBACK = ("localhost", "127.0.0.1", "::1")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_HOST = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9._-]{0,251}[A-Za-z0-9])?")
_AUTHORITY_DAYS = 3650
_PEM = serialization.Encoding.PEM


class Authority:
    """Issues and revokes the certificates of a federation's parties.

    Args:
        folder: Where `create` made it.

    >>> authority = Authority.create("new-certs", hosts=["fl.example.org"])
    >>> authority.issue_client("north").as_posix()
    'new-certs/clients/north'
    """

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        bundle = Bundle.read(folder / "ca")
        key = serialization.load_pem_private_key(bundle.key, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self.folder = folder
        self._key = key
        self._identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
        self._certificate = x509.load_pem_x509_certificate(bundle.certificate)

    @classmethod
    def create(cls, folder: str | Path, *, hosts: Sequence[str] = (), days: float = 365) -> Self:
        """Make a CA, and a server bundle that is valid for `hosts` and the loopback names."""
        folder = Path(folder)
        if (folder / "ca" / KEY).exists():
            raise InputError(f"{folder} already holds a CA, and it is never overwritten")
        _addresses(hosts)  # refuse a bad host before anything is written
        key = ec.generate_private_key(ec.SECP256R1())
        subject = _subject(f"fedsieve CA {x509.random_serial_number() % 16**8:08x}")
        certificate = (
            _builder(subject, subject, key, _AUTHORITY_DAYS)
            .add_extension(_usage(signs_certificates=True), critical=True)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .sign(key, hashes.SHA256())
        )
        _write_bundle(folder / "ca", certificate, certificate, key)
        authority = cls(folder)
        authority._publish([])
        authority.issue_server(hosts, days=days)
        return authority

    def issue_server(self, hosts: Sequence[str], *, days: float = 365) -> None:
        self._issue(self.folder / "server", "fedsieve server", days, _addresses(hosts))

    def issue_client(self, name: str, *, days: float = 365) -> Path:
        """A name's new certificate has the same identity, and so the same one vote, as its old."""
        check_client_name(name)
        folder = self.folder / "clients" / name
        certificate = self._issue(folder, name, days, [])
        record = self.folder / "ca" / "issued" / f"{certificate.serial_number:x}.pem"
        write_atomically(record, certificate.public_bytes(_PEM))
        return folder

    def revoke(self, name: str) -> None:
        """Revoke every certificate issued to `name` so far."""
        records = (self.folder / "ca" / "issued").glob("*.pem")
        issued = [x509.load_pem_x509_certificate(path.read_bytes()) for path in records]
        serials = {entry.serial_number for entry in issued if name_in(entry) == name}
        if not serials:
            known = ", ".join(sorted(set(map(name_in, issued)))) or "none"
            raise InputError(f"no certificate was issued to {name!r}. The clients are: {known}")
        earlier = x509.load_pem_x509_crl((self.folder / "ca" / REVOKED).read_bytes())
        self._publish(sorted(serials | {entry.serial_number for entry in earlier}))

    def _issue(
        self, folder: Path, name: str, days: float, addresses: list[x509.GeneralName]
    ) -> x509.Certificate:
        key = ec.generate_private_key(ec.SECP256R1())
        # The usage keeps a client from posing as the server.
        usage = ExtendedKeyUsageOID.SERVER_AUTH if addresses else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            _builder(_subject(name), self._certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
            .add_extension(self._identifier, critical=False)
        )
        if addresses:
            builder = builder.add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        certificate = builder.sign(self._key, hashes.SHA256())
        _write_bundle(folder, self._certificate, certificate, key)
        return certificate

    def _publish(self, serials: list[int]) -> None:
        now = datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self._certificate.subject,
            last_update=now,
            next_update=now + timedelta(days=_AUTHORITY_DAYS),
            revoked_certificates=[x509.RevokedCertificateBuilder(s, now).build() for s in serials],
        )
        revoked = (
            builder.add_extension(self._identifier, critical=False)
            .add_extension(x509.CRLNumber(len(serials)), critical=False)  # the list only grows
            .sign(self._key, hashes.SHA256())
        )
        for party in ("ca", "server"):
            write_atomically(self.folder / party / REVOKED, revoked.public_bytes(_PEM))


def check_client_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a client: use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _addresses(hosts: Sequence[str]) -> list[x509.GeneralName]:
    addresses: list[x509.GeneralName] = []
    for host in dict.fromkeys([*hosts, *LOOPBACK]):
        try:
            addresses.append(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            if not _HOST.fullmatch(host):
                raise InputError(
                    f"{host!r} is not a host name or IP address (omit the port)"
                ) from None
            addresses.append(x509.DNSName(host))
    return addresses


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # for a party whose clock is behind
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _write_bundle(
    folder: Path,
    authority: x509.Certificate,
    certificate: x509.Certificate,
    key: ec.EllipticCurvePrivateKey,
) -> None:
    secret = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_atomically(folder / AUTHORITY, authority.public_bytes(_PEM))
    write_atomically(folder / CERTIFICATE, certificate.public_bytes(_PEM))
    write_atomically(folder / KEY, secret, mode=0o600)

"""Who may connect, beyond what TLS has checked."""

import logging
import threading
import time
from collections import defaultdict, deque

from cryptography import x509

from fedsieve.common.errors import InputError
from fedsieve.common.transport.certificates import REVOKED, Bundle, expiry_problem

log = logging.getLogger(__name__)

MAX_CONNECTIONS_PER_MINUTE = 60


class Admission:
    def __init__(self, bundle: Bundle) -> None:
        self._path = bundle.folder / REVOKED
        self._authority = x509.load_pem_x509_certificate(bundle.authority)
        self._revoked = self._read()
        self._unreadable = False
        self._arrivals: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=MAX_CONNECTIONS_PER_MINUTE)
        )
        self._lock = threading.Lock()

    def refresh(self) -> None:
        """Pick up new revocations. A bad file leaves the old list in force."""
        try:
            self._revoked |= self._read()
            self._unreadable = False
        except InputError as error:
            if not self._unreadable:
                log.error("%s", error)
            self._unreadable = True

    def problem(self, certificate: x509.Certificate) -> str | None:
        if certificate.serial_number in self._revoked:
            return "its certificate was revoked"
        return expiry_problem(certificate)

    def too_frequent(self, name: str) -> bool:
        now = time.monotonic()
        with self._lock:
            arrivals = self._arrivals[name]
            if len(arrivals) == arrivals.maxlen and now - arrivals[0] < 60:
                return True
            arrivals.append(now)
            return False

    def _read(self) -> set[int]:
        try:
            revoked = x509.load_pem_x509_crl(self._path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the revocation list {self._path}: {error}") from error
        if not revoked.is_signature_valid(self._authority.public_key()):  # type: ignore[arg-type]
            raise InputError(f"the revocation list {self._path} is not signed by this CA")
        return {entry.serial_number for entry in revoked}

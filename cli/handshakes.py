"""Says why a TLS handshake failed, which gRPC tells only to its own log on standard error."""

import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_GRPC_CHATTER = re.compile(rb"[IW]\d{4} [\d:.]+ +\d+ \S+\.cc:\d+\] |WARNING: All log messages")
_CAUSES = {
    b"PEER_DID_NOT_RETURN_A_CERTIFICATE": "it has no certificate",
    b"certificate has expired": "its certificate has expired",
    b"certificate is not yet valid": "its certificate is not valid yet",
    b"unable to get local issuer": "its certificate was issued by another CA",
    b"self signed certificate": "its certificate was issued by another CA",
    b"unsupported certificate purpose": "its certificate is not a client's",
    b"WRONG_VERSION_NUMBER": "it does not use TLS",
    b"Handshake failed": "its TLS handshake failed",
}


@contextmanager
def explained_handshakes() -> Iterator[None]:
    """Enter this before gRPC is imported. All else on standard error passes through."""
    if "GRPC_TRACE" in os.environ:  # the user wants gRPC's log as it is
        yield
        return
    os.environ["GRPC_VERBOSITY"] = "INFO"
    source, sink = os.pipe()
    terminal = os.dup(2)
    os.dup2(sink, 2)
    os.close(sink)
    relay = threading.Thread(target=_relay, args=(source, terminal), daemon=True)
    relay.start()
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(terminal, 2)
        relay.join(timeout=2)


def _relay(source: int, terminal: int) -> None:
    with os.fdopen(source, "rb") as lines:
        for line in lines:
            if not _GRPC_CHATTER.match(line):
                os.write(terminal, line)
            elif cause := next((said for key, said in _CAUSES.items() if key in line), None):
                log.warning("Refused a connection: %s", cause)

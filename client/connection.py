"""Runs a ClientApp against a `GrpcGrid`, reconnecting until the run is over."""

import contextlib
import ipaddress
import logging
import queue
import random
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
from flwr.app import Context, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedsieve.common.errors import InputError, RunError, printable
from fedsieve.common.protocol.messages import MISMATCH
from fedsieve.common.transport.certificates import Bundle
from fedsieve.common.transport.frames import (
    CHANNEL_OPTIONS,
    METHOD,
    SERVICE,
    WELCOME,
    AnyFrame,
    Incoming,
    WireError,
    encode,
    parse,
)
from fedsieve.common.transport.nodes import answer, node_id

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 16 * 2**30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
# Without a pool of its own, a new channel would inherit the old one's backoff.
_OPTIONS = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))


def connect(
    app: ClientApp,
    address: str,
    certificates: str | Path,
    *,
    node_config: UserConfig | None = None,
    give_up_after: float = 86_400,
) -> None:
    """Answer a server until it ends the run.

    Raises `InputError` if this client is refused, and `RunError` if it gives up.

    Args:
        app: Any Flower ClientApp.
        address: The server's HOST:PORT.
        certificates: This client's bundle, which gives it its name.
        node_config: What the app finds in its context, beside `name`.
        give_up_after: For how many seconds to retry a server that is out of reach.

    >>> import threading
    >>> from fedsieve.server import GrpcGrid
    >>> with GrpcGrid("127.0.0.1:0", "certs/server") as grid:
    ...     given = ClientApp(), f"127.0.0.1:{grid.port}", "certs/clients/north"
    ...     threading.Thread(target=connect, args=given).start()
    ...     while not grid.names():
    ...         time.sleep(0.01)
    """
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or "/" in host:
        raise InputError(f"the server's address must be HOST:PORT, not {address!r}")
    bundle = Bundle.read(certificates)
    credentials = grpc.ssl_channel_credentials(bundle.authority, bundle.key, bundle.certificate)
    config = {**(node_config or {}), "name": bundle.name}
    context = Context(0, node_id(bundle.name), config, RecordDict(), {})
    # gRPC would send even this machine's own address to the proxy that the environment names.
    options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not _is_loopback(host))))
    pause, reached, complaint = _FIRST_PAUSE, time.monotonic(), None
    while True:
        with grpc.secure_channel(address, credentials, options) as channel:
            stream = _Stream(channel)
            try:
                stream.serve(app, context)
                return
            except grpc.RpcError as error:
                code, details = error.code(), printable(error.details() or "")
            except WireError as error:
                code, details = grpc.StatusCode.INTERNAL, str(error)
            finally:
                stream.close()
        _raise_if_refused(code, details, bundle, host)
        if stream.answered:
            pause, complaint = _FIRST_PAUSE, None
        if stream.admitted:
            reached = time.monotonic()
        if time.monotonic() - reached > give_up_after:
            raise RunError(f"gave up on {address} after {give_up_after:g} s: {details}")
        if details != complaint:
            log.warning("No link to %s (%s). Retrying.", address, details)
            complaint = details
        time.sleep(pause * random.uniform(0.5, 1))  # so that clients do not all return at once
        pause = min(2 * pause, _LONGEST_PAUSE)


class _Stream:
    def __init__(self, channel: grpc.Channel) -> None:
        self.admitted = self.answered = False
        self._replies: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        method: grpc.StreamStreamMultiCallable[bytes, AnyFrame] = channel.stream_stream(
            f"/{SERVICE}/{METHOD}", None, parse
        )
        self._call = method(self._outgoing())

    def serve(self, app: ClientApp, context: Context) -> None:
        self.admitted = WELCOME in (self._call.initial_metadata() or ())
        if self.admitted:
            log.info("Connected as %s", context.node_config["name"])
        for first in self._call:
            message = Incoming.start(first, MAX_MESSAGE_BYTES).finish(self._call)
            context.run_id = message.metadata.run_id
            reply = answer(app, message, context)
            self._replies.put(encode(reply))
            self.answered = True
            if reply.has_error() and reply.error.code == MISMATCH:
                self._flush()
                raise InputError(f"refused at joining: {reply.error.reason}")

    def close(self) -> None:
        self._replies.put(None)

    def _flush(self) -> None:
        """End our side and wait for the server's, so that the last reply has arrived."""
        self.close()
        with contextlib.suppress(grpc.RpcError):
            for _ in self._call:
                pass

    def _outgoing(self) -> Iterator[bytes]:
        while frames := self._replies.get():
            yield from frames


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def _raise_if_refused(code: grpc.StatusCode, details: str, bundle: Bundle, host: str) -> None:
    if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.ABORTED):
        raise InputError(f"the server refused {bundle.name}: {details}")
    if problem := bundle.problem():  # TLS closes the connection without a word
        raise InputError(f"the server refuses {bundle.name}: {problem}")
    if "unable to get local issuer" in details:
        raise InputError(f"the server and {bundle.folder} belong to different CAs")
    if "hostname verification" in details.lower():
        raise InputError(
            f"the server's certificate is not valid for {host}: "
            f"`fedsieve certs server DIR --host {host}` makes one that is"
        )

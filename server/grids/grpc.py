"""A Flower Grid over gRPC with mutual TLS: one stream for each long-lived client process."""

import copy
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Self, cast

import grpc
from cryptography import x509
from flwr.app import Message

from fedsieve.common.errors import InputError, RunError
from fedsieve.common.settings import MAX_CLIENTS
from fedsieve.common.transport.certificates import Bundle, name_in
from fedsieve.common.transport.frames import (
    CHANNEL_OPTIONS,
    METHOD,
    SERVICE,
    WELCOME,
    AnyFrame,
    parse,
)
from fedsieve.common.transport.nodes import node_id
from fedsieve.common.transport.open_files import allow_open_files
from fedsieve.server.grids.admission import Admission
from fedsieve.server.grids.base import MailboxGrid, accept
from fedsieve.server.grids.link import Link

log = logging.getLogger(__name__)

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_concurrent_streams", 2),
)


class GrpcGrid(MailboxGrid):
    """A Flower Grid whose clients connect over gRPC, with mutual TLS.

    Use it in a `with` block. If the block ends normally, clients are told that the run is over.
    After an exception they keep reconnecting, for the run may be resumed.

    Args:
        address: HOST:PORT. Port 0 picks a free one, which `port` then gives.
        certificates: The server's bundle.
        max_reply_bytes: A larger reply is refused before it is read. A function gives a limit
            that may change.

    >>> with GrpcGrid("127.0.0.1:0", "certs/server") as grid:
    ...     grid.names()
    {}
    """

    def __init__(
        self,
        address: str,
        certificates: str | Path,
        *,
        max_reply_bytes: int | Callable[[], int] = 2**30,
    ) -> None:
        super().__init__()
        allow_open_files(MAX_CLIENTS)
        bundle = Bundle.read(certificates)
        if problem := bundle.problem():
            raise InputError(f"the server cannot use {certificates}: {problem}")
        self._admission = Admission(bundle)
        self._max_reply_bytes = (
            max_reply_bytes if callable(max_reply_bytes) else lambda: max_reply_bytes
        )
        self._links: dict[int, tuple[Link, x509.Certificate]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._ending = grpc.StatusCode.UNAVAILABLE, "the server stopped"
        self._failure: str | None = None

        handler: grpc.RpcMethodHandler[AnyFrame, bytes] = grpc.stream_stream_rpc_method_handler(
            self._connect, parse
        )
        self._server = grpc.server(
            ThreadPoolExecutor(2 * MAX_CLIENTS),
            [grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})],
            options=CHANNEL_OPTIONS + _SERVER_OPTIONS,
            maximum_concurrent_rpcs=2 * MAX_CLIENTS,
        )
        credentials = grpc.ssl_server_credentials(
            [(bundle.key, bundle.certificate)], bundle.authority, require_client_auth=True
        )
        try:
            self.port = self._server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise InputError(f"cannot listen on {address}: it is in use or not valid") from error

    def __enter__(self) -> Self:
        self._server.start()
        threading.Thread(target=self._watch_certificates, daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self._ending = grpc.StatusCode.OK, "the run is over"
        self._closed.set()
        for link, _ in self._current().values():
            link.end(*self._ending)
        self._server.stop(grace=2).wait()

    def abort(self, reason: str) -> None:
        """From another thread, make the ServerApp's next call raise `RunError`."""
        self._failure = reason

    def names(self) -> dict[int, str]:
        self._raise_if_aborted()
        return {node: link.name for node, (link, _) in self._current().items()}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        links, ids = self._current(), []
        for message in messages:
            lifetime = accept(message)
            ids.append(message.metadata.message_id)
            self._mailbox.expect(copy.copy(message.metadata), lifetime)
            if found := links.get(message.metadata.dst_node_id):
                found[0].send(message)
            else:
                self._mailbox.fail(ids[-1], "the client is not connected")
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._raise_if_aborted()
        return super().pull_messages(message_ids)

    def _raise_if_aborted(self) -> None:
        if self._failure:
            raise RunError(self._failure)

    def _current(self) -> dict[int, tuple[Link, x509.Certificate]]:
        with self._lock:
            return {node: entry for node, entry in self._links.items() if not entry[0].ending}

    def _connect(
        self, frames: Iterator[AnyFrame], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        link = self._admit(context)
        if not context.add_callback(
            lambda: link.end(grpc.StatusCode.UNAVAILABLE, "the connection was lost")
        ):
            link.end(grpc.StatusCode.UNAVAILABLE, "the connection was lost")
        threading.Thread(target=link.receive, args=(frames,), daemon=True).start()
        context.send_initial_metadata((WELCOME,))
        yield from link.outgoing()
        assert link.ending
        if link.ending[0] != grpc.StatusCode.OK:
            context.abort(*link.ending)

    def _admit(self, context: grpc.ServicerContext) -> Link:
        (pem,) = cast(list[bytes], context.auth_context()["x509_pem_cert"])
        certificate = x509.load_pem_x509_certificate(pem)
        name = name_in(certificate)
        if self._admission.too_frequent(name):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "it reconnects too often")
        self._admission.refresh()
        if problem := self._admission.problem(certificate):
            log.warning("Refused %s: %s", name, problem)
            context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        link = Link(name, self._mailbox, self._max_reply_bytes, context.cancel)
        with self._lock:
            # One vote each. The newer connection wins, since the older may be dead unnoticed.
            if earlier := self._links.get(node_id(name)):
                earlier[0].end(grpc.StatusCode.ABORTED, "another process connected in its name")
            self._links[node_id(name)] = link, certificate
        if self._closed.is_set():
            link.end(*self._ending)
        return link

    def _watch_certificates(self) -> None:
        while not self._closed.wait(1):
            self._admission.refresh()
            for link, certificate in self._current().values():
                if problem := self._admission.problem(certificate):
                    log.warning("Disconnected %s: %s", link.name, problem)
                    link.end(grpc.StatusCode.PERMISSION_DENIED, problem)

"""The server's end of one client's stream."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator

import grpc
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from fedsieve.common.errors import printable
from fedsieve.common.transport.frames import AnyFrame, Incoming, WireError, encode
from fedsieve.server.grids.mailbox import Mailbox

log = logging.getLogger(__name__)

MAX_UNANSWERED = 16
_PARTING_SECONDS = 3


class Link:
    """A client may send one reply to each message and nothing else, which bounds its rate.

    It is sent one message at a time, so that one which expires in the queue never reaches it.
    """

    def __init__(
        self,
        name: str,
        mailbox: Mailbox,
        max_reply_bytes: Callable[[], int],
        cancel: Callable[[], object],
    ) -> None:
        self.name = name
        self.ending: tuple[grpc.StatusCode, str] | None = None
        self._mailbox = mailbox
        self._cancel = threading.Timer(_PARTING_SECONDS, cancel)
        self._cancel.daemon = True
        self._max_reply_bytes = max_reply_bytes
        self._outbox: queue.SimpleQueue[tuple[str, Iterator[bytes]] | None] = queue.SimpleQueue()
        self._turn = threading.Semaphore()
        self._unanswered: set[str] = set()
        self._lock = threading.Lock()

    def send(self, message: Message) -> None:
        key = message.metadata.message_id
        with self._lock:
            if self.ending or len(self._unanswered) >= MAX_UNANSWERED:
                self._mailbox.fail(key, "the client is not answering")
            else:
                self._unanswered.add(key)
                self._outbox.put((key, encode(message)))

    def end(self, code: grpc.StatusCode, reason: str) -> None:
        with self._lock:
            if self.ending:
                return
            self.ending = code, reason
            for key in self._unanswered:
                self._mailbox.fail(key, reason)
            self._unanswered.clear()
            self._outbox.put(None)
            self._turn.release()
        # A client that has stopped reading would otherwise hold its thread and messages for ever.
        self._cancel.start()

    def outgoing(self) -> Iterator[bytes]:
        while (queued := self._outbox.get()) and self._turn.acquire() and not self.ending:
            key, frames = queued
            if self._mailbox.is_open(key):
                yield from frames
            else:
                self._settle(key)

    def receive(self, frames: Iterator[AnyFrame]) -> None:
        """Deliver replies until the stream ends."""
        latest = ""
        try:
            for first in frames:
                incoming = Incoming.start(first, self._max_reply_bytes())
                key = incoming.hollow.metadata.reply_to_message_id
                if key not in self._unanswered:
                    if key == latest:
                        self._mailbox.deliver(key, Error(ErrorCode.UNKNOWN, "duplicate reply"))
                    raise WireError("a duplicate reply, or one to no message of this client's")
                reply = incoming.finish(frames)
                self._settle(key)
                self._mailbox.deliver(key, reply.error if reply.has_error() else reply.content)
                latest = key
        except WireError as error:
            self._reject(printable(str(error)))
        except grpc.RpcError:
            pass  # the link broke
        finally:
            self.end(grpc.StatusCode.UNAVAILABLE, "the connection was lost")

    def _settle(self, key: str) -> None:
        with self._lock:
            self._unanswered.discard(key)
        self._turn.release()

    def _reject(self, reason: str) -> None:
        """Breaking the protocol is a fault, not an absence: it must not hold up the quorum."""
        with self._lock:
            if self.ending:
                return
            log.warning("Disconnected %s: %s", self.name, reason)
            for key in self._unanswered:
                self._mailbox.deliver(key, Error(ErrorCode.UNKNOWN, reason))
            self._unanswered.clear()
        self.end(grpc.StatusCode.INVALID_ARGUMENT, reason)

"""The part of Flower's `Grid` that does not depend on the transport."""

import copy
import math
import secrets
import time
from abc import abstractmethod
from collections.abc import Collection, Iterable

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedsieve.common.protocol.messages import NOT_READY
from fedsieve.common.transport.flower_private import act_as_server, set_message_id
from fedsieve.server.grids.mailbox import Mailbox

RUN_ID = 1
_FOREIGN_POLL = 0.1

EXPIRED = {ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE}
_ABSENCES = {*EXPIRED, ErrorCode.NODE_UNAVAILABLE, NOT_READY}


def is_absence(reply: Message) -> bool:
    """Whether a reply only says that its client is not there to answer, which is no fault."""
    return reply.has_error() and reply.error.code in _ABSENCES


class NamedGrid(Grid):
    """A Grid whose nodes each have a name of their own."""

    _run = Run.create_empty(RUN_ID)

    @abstractmethod
    def names(self) -> dict[int, str]:
        """The connected nodes."""

    def enrolled(self) -> Iterable[str]:
        """Those who belong to the federation, whether or not they are connected now."""
        return ()

    def sizes(self) -> dict[str, int]:
        """How many samples each of them says that it trains on, where that is known."""
        return {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return copy.copy(self._run)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return sorted(self.names())

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=node, name=name) for node, name in sorted(self.names().items())]


class MailboxGrid(NamedGrid):
    """Keeps Flower's rules for ids, replies and TTLs. A transport adds `push_messages`."""

    def __init__(self) -> None:
        act_as_server(RUN_ID)
        self._mailbox = Mailbox(RUN_ID)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._mailbox.collect(message_ids)

    def wait(self, message_ids: Collection[str], timeout: float) -> None:
        """Block until one of the messages has a reply, or for at most `timeout` seconds."""
        self._mailbox.wait(message_ids, timeout)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        awaited, replies = set(self.push_messages(messages)), []
        while True:
            for reply in self.pull_messages(awaited):
                awaited.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
            left = deadline - time.monotonic()
            if not awaited or left <= 0:
                self._mailbox.abandon(awaited)
                return sorted(replies, key=lambda reply: reply.metadata.src_node_id)
            self.wait(awaited, min(left, 1))


def accept(message: Message) -> float:
    """Give a message its id, and say for how many more seconds it is valid."""
    asked = message.metadata
    if asked.reply_to_message_id or not asked.ttl > 0:
        raise ValueError("a Grid sends only messages that are not replies, with a positive TTL")
    set_message_id(message, secrets.token_hex(8))
    return float(asked.created_at + asked.ttl - time.time())


def wait_for_replies(grid: Grid, message_ids: Collection[str], timeout: float) -> None:
    """Another's Grid cannot be waited on, so it gets only a short pause before it is polled."""
    if isinstance(grid, MailboxGrid):
        grid.wait(message_ids, timeout)
    else:
        time.sleep(min(timeout, _FOREIGN_POLL))

"""The part of Flower's `Grid` that does not depend on the transport."""

import time
from abc import abstractmethod
from collections.abc import Collection, Iterable

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedsieve.common.errors import printable
from fedsieve.common.messages import NOT_READY

RUN_ID = 1

_ABSENCES = {
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
    NOT_READY,
}


def is_absence(reply: Message) -> bool:
    """Whether a reply only says that its client is not there to answer, which is no fault."""
    return reply.has_error() and reply.error.code in _ABSENCES


def node_names(grid: Grid) -> dict[int, str]:
    """A different name for each connected node. Unlike a certificate, a SuperLink may give none."""
    names = {node.node_id: printable(node.name, 64) for node in grid.get_nodes()}
    if all(names.values()) and len(set(names.values())) == len(names):
        return names
    return {node: f"node-{node}" for node in names}


class BaseGrid(Grid):
    _run = Run.create_empty(RUN_ID)

    @abstractmethod
    def names(self) -> dict[int, str]:
        """The connected nodes."""

    def wait(self, message_ids: Collection[str], timeout: float) -> None:
        """Block until one of the messages has a reply, or for at most `timeout` seconds."""
        time.sleep(min(timeout, 0.01))

    def forget(self, message_ids: Iterable[str]) -> None:
        """Give up on these messages, so that late replies are not kept."""

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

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

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        awaited, replies = set(self.push_messages(messages)), []
        while True:
            for reply in self.pull_messages(awaited):
                awaited.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
            left = deadline - time.monotonic()
            if not awaited or left <= 0:
                self.forget(awaited)
                return sorted(replies, key=lambda reply: reply.metadata.src_node_id)
            self.wait(awaited, min(left, 1))

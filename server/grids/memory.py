"""A Grid whose clients are function calls."""

import copy
import time
from collections.abc import Iterable, Mapping

from flwr.app import ArrayRecord, Context, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedsieve.common.transport.nodes import answer, node_id
from fedsieve.server.grids.base import RUN_ID, MailboxGrid, accept


class MemoryGrid(MailboxGrid):
    """Runs each named ClientApp in turn, in the caller's thread. Its node config holds `name`.

    A message's TTL runs as if its client had worked at the same time as the others.

    Args:
        apps: Each client's app, by name.

    >>> list(MemoryGrid({"north": ClientApp()}).names().values())
    ['north']
    """

    def __init__(self, apps: Mapping[str, ClientApp]) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[ClientApp, Context]] = {}
        for name, app in apps.items():
            config: UserConfig = {"name": name}
            context = Context(RUN_ID, node_id(name), config, RecordDict(), {})
            self._nodes[context.node_id] = app, context

    def names(self) -> dict[int, str]:
        return {
            node: str(context.node_config["name"]) for node, (_, context) in self._nodes.items()
        }

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        sent = [(accept(message), _copied(message)) for message in messages]
        outcomes = []
        for lifetime, message in sent:
            asked, start, reply = copy.copy(message.metadata), time.monotonic(), None
            if lifetime > 0 and (node := self._nodes.get(asked.dst_node_id)):
                reply = _copied(answer(node[0], message, node[1]))
            outcomes.append((asked, lifetime - (time.monotonic() - start), reply))
        for asked, left, reply in outcomes:
            self._mailbox.expect(asked, left)
            if reply:
                self._mailbox.deliver(asked.message_id, reply)
            else:
                self._mailbox.fail(asked.message_id, "there is no such client")
        return [asked.message_id for asked, _, _ in outcomes]


def _copied(message: Message) -> Message:
    """As if it had crossed a network. Only the arrays' bytes, which cannot change, are shared."""
    if message.has_error():
        return message
    content = RecordDict()
    for key, record in message.content.items():
        if isinstance(record, ArrayRecord):
            content[key] = ArrayRecord({name: copy.copy(array) for name, array in record.items()})
        else:
            content[key] = type(record)({k: copy.copy(v) for k, v in record.items()})  # type: ignore[misc]
    copied: Message = Message(content, metadata=copy.copy(message.metadata))  # type: ignore[call-overload]
    return copied

"""A Grid whose clients are function calls."""

import itertools
from collections.abc import Iterable, Mapping

from flwr.app import Context, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedsieve.common.wire.flower_private import act_as_server, set_message_id
from fedsieve.common.wire.nodes import answer, node_id
from fedsieve.server.grids.base import RUN_ID, BaseGrid


class MemoryGrid(BaseGrid):
    """Runs each named ClientApp in turn, in the caller's thread. Its node config holds `name`."""

    def __init__(self, apps: Mapping[str, ClientApp]) -> None:
        act_as_server(RUN_ID)
        self._nodes: dict[int, tuple[ClientApp, Context]] = {}
        for name, app in apps.items():
            config: UserConfig = {"name": name}
            context = Context(RUN_ID, node_id(name), config, RecordDict(), {})
            self._nodes[context.node_id] = app, context
        self._replies: dict[str, Message] = {}
        self._ids = map(str, itertools.count())

    def names(self) -> dict[int, str]:
        return {
            node: str(context.node_config["name"]) for node, (_, context) in self._nodes.items()
        }

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            ids.append(next(self._ids))
            set_message_id(message, ids[-1])
            app, context = self._nodes[message.metadata.dst_node_id]
            self._replies[ids[-1]] = answer(app, message, context)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in list(message_ids) if key in self._replies]

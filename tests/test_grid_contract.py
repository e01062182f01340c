"""What a Flower app may expect of any Grid.

The rules are those of `Grid`'s docstrings, and of the SuperLink's `LinkState`.
"""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from support import wait_until

from fedsieve.client import connect
from fedsieve.server import GrpcGrid, MemoryGrid
from fedsieve.server.grids.names import NodeNames

NAMES = ("a", "b", "c")


def counting_app(handled):
    """It changes what it is sent, and replies with a record that it goes on to change."""
    app, kept = ClientApp(), MetricRecord({"calls": 0})

    @app.query()
    def query(message, context):
        config, arrays = message.content["config"], message.content["arrays"]
        handled.append(config["value"])
        time.sleep(config["sleep"])
        config["value"] += 1
        config["list"].append(0)
        arrays["0"].data = ArrayRecord([arrays["0"].numpy() + 1])["0"].data
        kept["calls"] += 1
        content = RecordDict({"config": config, "arrays": arrays, "kept": kept})
        return Message(content, reply_to=message)

    return app


@pytest.fixture
def handled():
    return []


@pytest.fixture(params=["memory", "grpc"])
def grid(request, authority, handled):
    apps = {name: counting_app(handled) for name in NAMES}
    if request.param == "memory":
        yield MemoryGrid(apps)
        return
    with GrpcGrid("127.0.0.1:0", str(authority.folder / "server")) as grid:
        for name, app in apps.items():
            arguments = app, f"127.0.0.1:{grid.port}", str(authority.issue_client(name))
            threading.Thread(target=connect, args=arguments, daemon=True).start()
        wait_until(lambda: len(grid.names()) == len(NAMES))
        yield grid


def content(value=0, sleep=0):
    config = ConfigRecord({"value": value, "sleep": sleep, "list": [0]})
    return RecordDict({"config": config, "arrays": ArrayRecord([np.zeros(2)])})


def to_first(grid, body=None, **options):
    return Message(body or content(), min(grid.get_node_ids()), "query", **options)


def replies_to(grid, ids):
    found = {}

    def complete():
        pulled = grid.pull_messages([key for key in ids if key not in found])
        found.update({reply.metadata.reply_to_message_id: reply for reply in pulled})
        return len(found) == len(ids)

    wait_until(complete, 20)
    return [found[key] for key in ids]


def test_a_reply_says_who_answered_what(grid):
    messages = [Message(content(), node, "query", group_id="g") for node in grid.get_node_ids()]
    ids = list(grid.push_messages(iter(messages)))
    assert ids == [message.metadata.message_id for message in messages]
    for message, reply in zip(messages, replies_to(grid, ids), strict=True):
        told = reply.metadata
        assert (told.src_node_id, told.dst_node_id) == (
            message.metadata.dst_node_id,
            SUPERLINK_NODE_ID,
        )
        assert (told.group_id, told.message_type, told.run_id) == ("g", "query", grid.run.run_id)


def test_each_client_gets_its_own_copy(grid):
    shared = content()
    replies = grid.send_and_receive([Message(shared, n, "query") for n in grid.get_node_ids()])
    for held, count in [(shared, 0), *((reply.content, 1) for reply in replies)]:
        assert (held["config"]["value"], len(held["config"]["list"])) == (count, count + 1)
        assert held["arrays"]["0"].numpy().tolist() == [count, count]
    assert len(replies) == len(NAMES)


def test_a_message_is_sent_as_it_was_when_pushed_and_so_is_a_reply(grid):
    reused, ids = content(sleep=0.05), []
    for value in (0, 10, 20):
        reused["config"]["value"] = value
        ids += grid.push_messages([to_first(grid, reused)])
    replies = [reply.content for reply in replies_to(grid, ids)]
    assert [reply["config"]["value"] for reply in replies] == [1, 11, 21]
    assert [reply["kept"]["calls"] for reply in replies] == [1, 2, 3]


def test_waiting_without_a_timeout_ends_with_the_ttl(grid):
    (reply,) = grid.send_and_receive([to_first(grid, content(sleep=1), ttl=0.2)], timeout=None)
    assert reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE
    (reply,) = grid.send_and_receive([to_first(grid, content(5))])
    assert reply.content["config"]["value"] == 6


def test_a_message_that_expires_while_it_waits_is_not_delivered(grid, handled):
    slow, stale = to_first(grid, content(1, sleep=0.5)), to_first(grid, content(2), ttl=0.1)
    ids = [*grid.push_messages([slow]), *grid.push_messages([stale])]
    assert [reply.has_error() for reply in replies_to(grid, ids)] == [False, True]
    grid.send_and_receive([to_first(grid, content(3))])
    assert handled == [1, 3]


def test_a_reply_is_given_once_and_only_within_the_ttl(grid):
    ids = list(grid.push_messages([to_first(grid), to_first(grid, ttl=0.2)]))
    assert replies_to(grid, ids[:1])[0].has_content()
    time.sleep(0.3)
    for reply in replies_to(grid, [*ids, "never sent"]):
        assert reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE
        assert reply.metadata.src_node_id == SUPERLINK_NODE_ID


def test_a_timeout_does_not_end_a_message(grid):
    message = to_first(grid, content(sleep=0.3))
    replies = grid.send_and_receive([message], timeout=0.01)
    (reply,) = replies or replies_to(grid, [message.metadata.message_id])
    assert reply.content["config"]["value"] == 1


def test_failures_come_back_as_replies(grid):
    (absent,) = grid.send_and_receive([Message(content(), 12345, "query")])
    assert absent.error.code == ErrorCode.NODE_UNAVAILABLE
    (failed,) = grid.send_and_receive([to_first(grid, RecordDict({"odd": ConfigRecord()}))])
    assert failed.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION


def test_an_invalid_message_is_refused(grid):
    (reply,) = grid.send_and_receive([to_first(grid)])
    for message in (reply, to_first(grid, ttl=-1.0)):
        with pytest.raises(ValueError, match="not replies, with a positive TTL"):
            grid.push_messages([message])


def test_a_blank_or_taken_name_renames_no_other_node():
    nodes, names = {7: "north", 8: "south"}, NodeNames()
    link = SimpleNamespace(
        get_nodes=lambda: [NodeInfo(node_id=node, name=name) for node, name in nodes.items()]
    )
    assert names.of(link) == nodes
    nodes |= {1: "north", 2: " ", 3: "node-2"}
    assert names.of(link) == {7: "north", 8: "south", 1: "node-1", 2: "node-2", 3: "node-3"}

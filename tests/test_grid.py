"""The gRPC Grid, over real sockets with mutual TLS."""

import contextlib
import queue
import resource
import shutil
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from traceback import extract_stack

import grpc
import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from support import ROOT, InMemory, fedsieve, free_port, relay, rounds_of, save_blobs, wait_until

from fedsieve.client import connect
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.transport.authority import Authority
from fedsieve.common.transport.certificates import Bundle
from fedsieve.common.transport.flower_private import set_message_id
from fedsieve.common.transport.frames import Incoming, encode
from fedsieve.common.transport.grid_pb2 import Frame
from fedsieve.common.transport.nodes import node_id
from fedsieve.server import GrpcGrid
from fedsieve.server.federation.patience import Patience
from fedsieve.server.grids.admission import MAX_CONNECTIONS_PER_MINUTE


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def grid(authority, pool):
    with GrpcGrid("127.0.0.1:0", authority.folder / "server", max_reply_bytes=2**23) as grid:
        grid.address = f"127.0.0.1:{grid.port}"
        yield grid


class RawClient:
    """Speaks the protocol by hand, so that it can break it."""

    def __init__(self, address, bundle, *, anonymous=False):
        bundle = Bundle.read(bundle)
        identity = () if anonymous else (bundle.key, bundle.certificate)
        self.channel = grpc.secure_channel(
            address, grpc.ssl_channel_credentials(bundle.authority, *identity)
        )
        self.frames = queue.SimpleQueue()
        method = self.channel.stream_stream("/fedsieve.Grid/Connect", None, Frame.FromString)
        self.call = method(iter(self.frames.get, None), timeout=30)
        self.call.initial_metadata()

    def receive(self):
        return Incoming.start(next(self.call), 2**30).finish(self.call)

    def reply(self, message, content=None):
        for frame in encode(Message(content or RecordDict(), reply_to=message)):
            self.frames.put(frame)

    def ending(self):
        with pytest.raises(grpc.RpcError) as error:
            list(self.call)
        self.frames.put(None)
        return error.value.details()


def ask(grid, *names):
    return list(
        grid.push_messages([Message(RecordDict(), node_id(name), "query") for name in names])
    )


def test_stock_fedavg_with_a_stock_client_app(authority, processes):
    with GrpcGrid("127.0.0.1:0", authority.folder / "server") as grid:
        clients = [
            processes.start(
                "client",
                *(ROOT / "tests" / "stock_client.py", f"localhost:{grid.port}"),
                *(authority.issue_client(f"c{size}"), size),
                program="python",
            )
            for size in (1, 3)
        ]
        initial = ArrayRecord([np.zeros((700, 1000), "float32"), np.ones(2)])
        result = FedAvg().start(grid, initial, num_rounds=3, timeout=60)
    large, small = result.arrays.to_numpy_ndarrays()
    step = (1 * 1 + 3 * 3) / 4
    assert (large == 3 * step).all()
    assert (small == 1 + 3 * step).all()
    assert result.evaluate_metrics_clientapp[3]["calls"] == 3
    assert [client.wait(30) for client in clients] == [0, 0]


def test_a_client_cannot_reply_for_another(grid, authority):
    alice, mallory = (
        RawClient(grid.address, authority.issue_client(n)) for n in ("alice", "mallory")
    )
    for_alice, for_mallory = ask(grid, "alice", "mallory")
    message = mallory.receive()
    message.metadata.dst_node_id = node_id("alice")
    mallory.reply(message)
    (reply,) = wait_until(lambda: grid.pull_messages([for_mallory]))
    assert reply.metadata.src_node_id == node_id("mallory")

    set_message_id(message, for_alice)
    mallory.reply(message)
    assert "no message of this client's" in mallory.ending()
    assert not grid.pull_messages([for_alice])
    alice.reply(alice.receive())
    assert wait_until(lambda: grid.pull_messages([for_alice]))[0].has_content()


def test_a_duplicate_reply_voids_the_first(grid, authority):
    client = RawClient(grid.address, authority.issue_client("twice"))
    ids, message = ask(grid, "twice"), client.receive()
    client.reply(message)
    client.reply(message)
    assert "duplicate" in client.ending()
    assert grid.pull_messages(ids)[0].error.reason == "duplicate reply"


def test_an_oversized_reply_is_refused(grid, authority):
    client = RawClient(grid.address, authority.issue_client("big"))
    ids = ask(grid, "big")
    client.reply(client.receive(), RecordDict({"a": ArrayRecord([np.zeros(2**21)])}))
    assert "over the limit" in client.ending()
    assert "over the limit" in grid.pull_messages(ids)[0].error.reason


@pytest.mark.parametrize(
    "junk",
    [b"\xff" * 40, Frame(header=b"\x01\x02").SerializeToString(), bytes(2**23)],
    ids=["frame", "header", "huge"],
)
def test_junk_ends_only_its_own_stream(grid, authority, junk):
    good, bad = (RawClient(grid.address, authority.issue_client(n)) for n in ("good", "bad"))
    ids = ask(grid, "good", "bad")
    bad.frames.put(junk)
    bad.ending()
    good.reply(good.receive())
    assert wait_until(lambda: grid.pull_messages(ids[:1]))[0].has_content()
    assert wait_until(lambda: grid.pull_messages(ids[1:]))[0].has_error()
    assert list(grid.names().values()) == ["good"]


def test_one_vote_for_each_name(grid, authority):
    first = RawClient(grid.address, authority.issue_client("alice"))
    second = RawClient(grid.address, authority.issue_client("alice"))
    assert "another process" in first.ending()
    assert list(grid.names().values()) == ["alice"]
    assert second.call.is_active()


def test_a_replaced_stream_that_is_not_read_frees_its_thread(grid, authority):
    bundle = authority.issue_client("deaf")
    first = RawClient(grid.address, bundle)
    large = RecordDict({"a": ArrayRecord([np.zeros(2**24)])})
    grid.push_messages([Message(large, node_id("deaf"), "query")])
    next(first.call)
    second = RawClient(grid.address, bundle)

    def serving():
        frames = sys._current_frames().values()
        return sum(
            any(f.name == "_stream_response_in_pool" for f in extract_stack(top)) for top in frames
        )

    wait_until(lambda: serving() == 1, 20)
    assert second.call.is_active()


def test_connections_are_rate_limited(grid, authority):
    bundle = authority.issue_client("eager")
    for _ in range(MAX_CONNECTIONS_PER_MINUTE):
        RawClient(grid.address, bundle).frames.put(None)
    assert "too often" in RawClient(grid.address, bundle).ending()


def test_revoking_cuts_off_a_connected_client(grid, authority, pool):
    client = pool.submit(connect, ClientApp(), grid.address, authority.issue_client("alice"))
    wait_until(grid.names)
    authority.revoke("alice")
    with pytest.raises(InputError, match="revoked"):
        client.result(20)
    assert not grid.names()


def test_a_client_waits_for_the_server_and_returns_after_its_crash(authority, pool):
    address, bundle = f"127.0.0.1:{free_port()}", authority.issue_client("alice")
    with pytest.raises(RunError, match="gave up"):
        connect(ClientApp(), address, bundle, give_up_after=0.2)
    client = pool.submit(connect, ClientApp(), address, bundle, give_up_after=60)
    with contextlib.suppress(KeyError), GrpcGrid(address, authority.folder / "server") as grid:
        wait_until(grid.names)
        raise KeyError
    with GrpcGrid(address, authority.folder / "server") as grid:
        wait_until(grid.names)
        with pytest.raises(InputError, match="in use"):
            GrpcGrid(address, authority.folder / "server")
    assert client.result(20) is None


def test_a_wrong_host_name_is_explained(authority):
    with (
        GrpcGrid("127.0.0.2:0", authority.folder / "server") as grid,
        pytest.raises(InputError, match=r"not valid for 127\.0\.0\.2"),
    ):
        connect(ClientApp(), f"127.0.0.2:{grid.port}", authority.issue_client("a"), give_up_after=3)


def test_bad_certificates_are_refused_and_both_sides_give_the_likely_cause(tmp_path, processes):
    certs, address = tmp_path / "certs", f"127.0.0.1:{free_port()}"
    assert fedsieve("certs", "init", certs, "--client", "good").returncode == 0
    assert fedsieve("certs", "add", certs, "revoked").returncode == 0
    assert fedsieve("certs", "revoke", certs, "revoked").returncode == 0
    assert {stat.S_IMODE(key.stat().st_mode) for key in certs.rglob("key.pem")} == {0o600}
    assert "never overwritten" in fedsieve("certs", "init", certs).stdout
    assert "cannot name a client" in fedsieve("certs", "add", certs, "../x").stdout

    shadow, test = (save_blobs(tmp_path / f"{seed}.npz", 100, seed=seed) for seed in (1, 2))
    flags = ["--shadow", shadow, "--test", test, "--listen", address, "--out", "out"]
    processes.start("server", "server", "--certs", certs / "server", *flags)
    wait_until(lambda: "Listening" in processes.output("server"))

    def refused(bundle, client_says, server_says):
        with pytest.raises(InputError, match=client_says):
            connect(ClientApp(), address, bundle, give_up_after=10)
        wait_until(lambda: server_says in processes.output("server"), 20)

    foreign = Authority.create(tmp_path / "foreign").issue_client("stranger")
    refused(foreign, "different CAs", "another CA's")
    shutil.copy(certs / "server" / "ca.pem", foreign)
    refused(foreign, "issued by another CA", "another CA's")
    refused(Authority(certs).issue_client("old", days=-0.5), "expired on", "expired")
    refused(
        certs / "clients" / "revoked", "was revoked", "Refused revoked: its certificate was revoked"
    )
    RawClient(address, certs / "clients" / "good", anonymous=True).ending()
    refused(tmp_path / "nothing", "no usable certificate", "may be missing")
    assert ".cc:" not in processes.output("server")


def test_patience_with_a_client_that_is_always_late_is_bounded():
    patience, waited = Patience(deadline=60), 0
    for _ in range(1000):
        patience.earn([1, 2], 0.01)
        delay = min(59, patience.longest([1]))
        patience.spend([1], delay)
        waited += delay
    assert waited < 60 + 3 * 1000 * 0.01
    assert patience.longest([2]) == 60


def run_over(grid, authority, pool, folder, mods, **settings):
    data = save_blobs(folder / "data.npz", 500)
    run = InMemory(folder, data=data, mods=mods, audit={"enabled": False}, **settings)
    for name, app in run.apps().items():
        pool.submit(connect, app, grid.address, authority.issue_client(name), give_up_after=5)
    run.run(grid)
    return rounds_of(run.out)


def test_a_client_just_inside_the_deadline_cannot_stall_every_round(
    tmp_path, grid, authority, pool, caplog
):
    def dawdle(message, context, honest):
        time.sleep(0.8)
        return honest(message, context)

    mods = {"client-1": [dawdle]}
    rounds = run_over(grid, authority, pool, tmp_path, mods, rounds=400, network={"deadline": 1})
    assert 0 < sum("client-1" in line["deviations"] for line in rounds) < 10
    assert all(
        ("client-1" in line["missing"]) != ("client-1" in line["deviations"]) for line in rounds
    )
    assert "This client is too slow" in caplog.text
    assert not any("unchanged" in line for line in rounds)


def test_without_a_quorum_the_server_waits_and_says_for_whom(
    tmp_path, grid, authority, pool, caplog
):
    hung = threading.Event()

    def hang(message, context, honest):
        if message.metadata.group_id == "0.3" and not hung.is_set():
            hung.set()
            wait_until(lambda: "Waiting for client-2: 2 replied, 3 needed" in caplog.text, 30)
        return honest(message, context)

    mods = {"client-2": [hang]}
    rounds = run_over(
        grid, authority, pool, tmp_path, mods, clients=3, rounds=5, network={"deadline": 1}
    )
    assert "Waiting for client-2" in caplog.text
    assert [len(line["deviations"]) for line in rounds] == [3] * 5


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_certificates_pass_strict_verification(authority):
    bundles = {"sslserver": authority.folder / "server", "sslclient": authority.issue_client("a")}

    def verify(purpose):
        flags = ["-x509_strict", "-purpose", purpose, "-CAfile", "ca.pem", "-crl_check"]
        command = ["openssl", "verify", *flags, "-CRLfile", "revoked.pem"]
        certificate, folder = bundles[purpose] / "cert.pem", bundles["sslserver"]
        return subprocess.run([*command, certificate], cwd=folder, capture_output=True, text=True)

    assert [verify(purpose).stderr for purpose in bundles] == ["", ""]
    authority.revoke("a")
    assert "certificate revoked" in verify("sslclient").stderr


@pytest.fixture
def proxy(monkeypatch):
    """An office's proxy, which tunnels to this machine. Gives the requests that it has seen."""
    listener, requests = socket.create_server(("127.0.0.1", 0)), []

    def serve():
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                requests.append(near.recv(4096).split()[1].decode())
                far = socket.create_connection(("127.0.0.1", int(requests[-1].split(":")[-1])))
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                relay(near, far)

    threading.Thread(target=serve, daemon=True).start()
    for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
    with listener:
        yield requests


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "fl.test"])
def test_only_a_server_elsewhere_is_reached_through_the_proxy(authority, pool, proxy, host):
    authority.issue_server([host])
    with GrpcGrid("127.0.0.1:0", authority.folder / "server") as grid:
        address = f"{host}:{grid.port}"
        pool.submit(connect, ClientApp(), address, authority.issue_client("a"), give_up_after=5)
        wait_until(grid.names, 20)
    assert proxy == ([address] if host == "fl.test" else [])


def test_the_limit_on_open_files_is_raised_or_named(tmp_path, authority):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        with GrpcGrid("127.0.0.1:0", authority.folder / "server"):
            assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(hard, 2100)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    shadow, test = (save_blobs(tmp_path / f"{seed}.npz", 100, seed=seed) for seed in (1, 2))
    flags = ["--shadow", shadow, "--test", test, "--clients", 1000, "--out", tmp_path / "out"]
    result = fedsieve(
        *("server", "--certs", authority.folder / "server", "--listen", "127.0.0.1:0", *flags),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)),
    )
    assert result.returncode == 2
    assert "limit on open files" in result.stdout

"""A seeded campaign of faults against a real server and clients.

FEDSIEVE_FAULTS=100 runs the long one.
"""

import contextlib
import os
import signal
import socket
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    assert_each_round_once,
    count_rounds,
    fedsieve,
    free_port,
    relay,
    save_blobs,
    summary_of,
    wait_until,
)

FAULTS = int(os.environ.get("FEDSIEVE_FAULTS", "8"))
SEED = int(os.environ.get("FEDSIEVE_FAULT_SEED", "0"))
CYCLES, CLIENTS = 3, 5
ROUNDS = max(300, 60 * FAULTS)
SETTINGS = f"""
data = "data.npz"
clients = {CLIENTS}
rounds = {ROUNDS}
training = {{ batch-size = 128, momentum = 0.5 }}
optimizer = {{ name = "Adam", learning-rate = 0.005 }}
audit = {{ threshold = 0.01, cycles = {CYCLES}, references = 2, folds = false, withdraw = 0.05 }}
remedy = {{ name = "none" }}
network = {{ deadline = 2, checkpoint-every = 0.3 }}
"""


class Cable:
    """A TCP relay that can be cut."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._ends, self._cut_until = [], 0
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def cut(self, seconds):
        self._cut_until = time.monotonic() + seconds
        while self._ends:
            with contextlib.suppress(OSError):
                self._ends.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self, port):
        while True:
            near, _ = self._listener.accept()
            try:
                if time.monotonic() < self._cut_until:
                    raise OSError
                far = socket.create_connection(("127.0.0.1", port))
            except OSError:
                near.close()
                continue
            self._ends += [near, far]
            relay(near, far)


@pytest.mark.slow
def test_a_run_loses_nothing_to_faults(tmp_path, processes):
    save_blobs(tmp_path / "data.npz", 1500, noise=0.6)
    (tmp_path / "run.toml").write_text(SETTINGS)
    assert (
        fedsieve("provision", "--config", "run.toml", "--out", "parties", cwd=tmp_path).returncode
        == 0
    )
    port, out, rng = free_port(), tmp_path / "out", np.random.default_rng(SEED)
    cables = {f"client-{number + 1}": Cable(port) for number in range(CLIENTS)}
    running, withdrawn = {}, {name: set() for name in cables}

    def start(name):
        if name == "server":
            role = ["server", "--listen", f"127.0.0.1:{port}", "--out", out, "--resume"]
        else:
            role = ["client", "--server", f"127.0.0.1:{cables[name].port}"]
        own = ["--certs", f"parties/{name}", "--config", f"parties/{name}/settings.toml"]
        running[name] = processes.start(name, *role, *own)

    def check_ledgers():
        for name in cables:
            for ledger in (tmp_path / "parties" / name / "state").glob("*/ledger.safetensors"):
                now = set(load_file(ledger)["withdrawn"])
                assert now >= withdrawn[name]
                withdrawn[name] = now

    for name in ["server", *cables]:
        start(name)
    # Two faults strike as an audit begins, and the rest at any round but the last few.
    moments = sorted([ROUNDS, 2 * ROUNDS, *rng.integers(1, CYCLES * ROUNDS - 150, FAULTS - 2)])
    faults = rng.permutation(np.resize(["kill server", "kill client", "hang", "cut"], FAULTS))
    for moment, fault in zip(moments, faults, strict=True):
        wait_until(lambda at=moment: count_rounds(out) >= at or running["server"].poll(), 300)
        assert running["server"].poll() is None, processes.output("server")
        name = "server" if fault == "kill server" else rng.choice(list(cables))
        seconds = rng.uniform(0.2, 4)
        if fault == "cut":
            cables[name].cut(seconds)
        elif fault == "hang":
            running[name].send_signal(signal.SIGSTOP)
            threading.Timer(seconds, running[name].send_signal, [signal.SIGCONT]).start()
        else:
            running[name].kill()
            assert running[name].wait() == -signal.SIGKILL
            start(name)
        check_ledgers()

    assert running["server"].wait(300) == 3, processes.output("server")
    check_ledgers()
    summary = summary_of(out)
    assert len(summary["audits"]) == CYCLES
    assert summary["unchanged_rounds"] == 0
    assert_each_round_once(out, ROUNDS)
    for name, client in summary["clients"].items():
        assert 0 < client["withdrawn"] <= len(withdrawn[name])
        assert client["rejected"] == 0
    assert "Traceback" not in "".join(map(processes.output, running))

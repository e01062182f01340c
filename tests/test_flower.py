"""The same apps on Flower's own runtimes."""

import os
import socket

import pytest
from support import (
    ROOT,
    assert_each_round_once,
    fedsieve,
    free_port,
    save_blobs,
    summary_of,
    wait_until,
)

SETTINGS = """
data = "data.npz"
clients = {clients}
rounds = {rounds}
max-faulty = {faulty}
training = {{ batch-size = 64, local-steps = {steps}, momentum = 0 }}
optimizer = {{ name = "{optimizer}", learning-rate = {rate}, schedule = "constant" }}
audit = {{ threshold = 0.01, cycles = 2, references = 2 }}
network = {{ deadline = 600, join-wait = 1200, checkpoint-every = 600 }}
"""


class SuperLink:
    def __init__(self, folder, processes, *flags):
        self.folder, self.processes, self.port = folder, processes, free_port()
        self.home = {"FLWR_HOME": folder / "flwr"}
        (folder / "flwr").mkdir()
        (folder / "flwr" / "config.toml").write_text(
            f'[superlink]\ndefault = "test"\n[superlink.test]\n'
            f'address = "127.0.0.1:{self.port}"\ninsecure = true\n'
        )
        processes.start(
            "superlink",
            *("--insecure", "--disable-runtime-dependency-installation"),
            *("--host", "127.0.0.1", "--port", self.port, *flags),
            program="flower-superlink",
            **self.home,
        )
        wait_until(self._listening)

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def run(self, *flags):
        out, config = self.folder / "out", self.folder / "parties" / "server" / "settings.toml"
        self.processes.start(
            "run",
            *("run", ROOT / "examples" / "flower", "--stream", *flags),
            *("--run-config", f"config='{config}' out='{out}'"),
            program="flwr",
            **self.home,
        ).wait(1800)
        assert (out / "summary.json").exists(), self.processes.output("run")
        return out


def provision(folder, **settings):
    save_blobs(folder / "data.npz", 1200, noise=0.6)
    (folder / "run.toml").write_text(SETTINGS.format(**settings))
    assert (
        fedsieve("provision", "--config", "run.toml", "--out", "parties", cwd=folder).returncode
        == 0
    )


def assert_audited_and_retrained(out, clients, rounds):
    summary = summary_of(out)
    assert len(summary["audits"]) == 2
    assert len(summary["clients"]) == clients
    assert summary["unchanged_rounds"] == 0
    assert sum(client["withdrawn"] for client in summary["clients"].values()) > 0
    assert_each_round_once(out, rounds)


def test_on_a_stock_superlink(tmp_path, processes):
    # Few rounds with many local steps, as a message takes seconds here.
    provision(tmp_path, clients=2, rounds=2, faulty=0, steps=300, optimizer="SGD", rate=0.3)
    link = SuperLink(tmp_path, processes)
    for name in ("client-1", "client-2"):
        processes.start(
            name,
            *("--insecure", "--superlink", f"127.0.0.1:{link.port}", "--port", free_port()),
            *("--node-config", f"config='{tmp_path / 'parties' / name / 'settings.toml'}'"),
            program="flower-supernode",
            FLWR_HOME=tmp_path / name,
        )
    assert_audited_and_retrained(link.run(), 2, 2)


@pytest.mark.skipif(
    "FEDSIEVE_SIMULATED_CLIENTS" not in os.environ,
    reason="set FEDSIEVE_SIMULATED_CLIENTS, with the simulation extra installed",
)
def test_on_the_simulation_engine(tmp_path, processes):
    clients = int(os.environ["FEDSIEVE_SIMULATED_CLIENTS"])
    provision(tmp_path, clients=clients, rounds=40, faulty=1, steps=1, optimizer="Adam", rate=0.03)
    link = SuperLink(tmp_path, processes, "--simulation")
    out = link.run("--federation-config", f"num-supernodes={clients} client-resources-num-cpus=1")
    assert_audited_and_retrained(out, clients, 40)

"""The same apps on Flower's own runtimes."""

import os
import re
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
audit = {{ threshold = 0.01, cycles = 2, references = 2, folds = false }}
remedy = {{ name = "none" }}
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

    def add_node(self, name, config):
        self.processes.start(
            name,
            *("--insecure", "--superlink", f"127.0.0.1:{self.port}", "--port", free_port()),
            *("--node-config", config),
            program="flower-supernode",
            FLWR_HOME=self.folder / name,
        )

    def run_app(self, example, *flags):
        command = "run", ROOT / "examples" / example, "--stream", *flags
        self.processes.start("run", *command, program="flwr", **self.home).wait(1800)
        return self.processes.output("run")

    def run(self, *flags):
        out, config = self.folder / "out", self.folder / "parties" / "server" / "settings.toml"
        output = self.run_app("flower", *flags, "--run-config", f"config='{config}' out='{out}'")
        assert (out / "summary.json").exists(), output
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


@pytest.mark.slow
def test_on_a_stock_superlink(tmp_path, processes):
    # Few rounds with many local steps, as a message takes seconds here.
    provision(tmp_path, clients=2, rounds=2, faulty=0, steps=300, optimizer="SGD", rate=0.3)
    link = SuperLink(tmp_path, processes)
    for name in ("client-1", "client-2"):
        link.add_node(name, f"config='{tmp_path / 'parties' / name / 'settings.toml'}'")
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


@pytest.mark.skipif("FEDSIEVE_QUICKSTART" not in os.environ, reason="set FEDSIEVE_QUICKSTART")
def test_the_quickstart_is_protected_on_a_superlink(tmp_path, processes):
    link = SuperLink(tmp_path, processes)
    for index in range(4):
        hostile = str(index == 0).lower()
        link.add_node(f"node-{index}", f"partition-id={index} num-partitions=4 hostile={hostile}")
    output = link.run_app("quickstart", "--run-config", "rounds=2")
    assert output.count("Left out the update of") == 2, output
    assert float(re.findall(r"'accuracy': '?([\d.e+-]+)", output)[-1]) > 0.7

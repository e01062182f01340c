"""Data, processes and federations for the tests."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from fedsieve.api.splitting import share_out
from fedsieve.client import client_app
from fedsieve.common.data import write_npz
from fedsieve.common.settings import ClientSettings, RunSettings
from fedsieve.server import MemoryGrid, open_run
from fedsieve.server.federation.events import Stage, Started

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def blobs(count, *, seed=0, noise=0.0, features=40):
    """Four well-separated classes. Models memorise the share `noise` whose labels are random."""
    centres = np.random.default_rng(99).normal(size=(4, features))
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=count)
    x = (centres[y] + rng.normal(size=(count, features))).astype(np.float32)
    return x, np.where(rng.random(count) < noise, rng.integers(4, size=count), y)


def save_blobs(path, count, **options):
    x, y = blobs(count, **options)
    np.savez(path, x=x, y=y)
    return path


def fedsieve(*arguments, **options):
    """Run the command to its end. `stdout` holds both streams, with line wrapping undone."""
    result = subprocess.run(
        [BIN / "fedsieve", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        **options,
    )
    result.stdout = " ".join(result.stdout.split())
    return result


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def relay(near, far):
    """Pass bytes both ways between two sockets, in the background."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    for ends in ((near, far), (far, near)):
        ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=copy, args=ends, daemon=True).start()


def count_rounds(folder):
    path = folder / "rounds.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def rounds_of(folder):
    """The complete lines: a running server may be writing the last."""
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().split("\n")[:-1]]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_each_round_once(folder, per_cycle):
    """A cycle with noise chooses its own number of rounds."""
    audits = sorted(summary_of(folder)["audits"], key=lambda audit: audit["cycle"]) or [{}]
    logged = [(line["cycle"], line["round"]) for line in rounds_of(folder)]
    lengths = [
        max(r for c, r in logged if c == cycle)
        if audit.get("remedy", {}).get("noise")
        else per_cycle
        for cycle, audit in enumerate(audits)
    ]
    assert logged == [(c, r + 1) for c, length in enumerate(lengths) for r in range(length)]


def processes_naming(text):
    """The ids of live processes whose command line holds `text`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if str(text).encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
    return found


class Processes:
    """Starts named background processes, keeps their output, and ends them all."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def start(self, name, *arguments, program="fedsieve", **environment):
        with (self.folder / f"{name}.log").open("a") as log:
            self.started.append(
                subprocess.Popen(
                    [BIN / program, *map(str, arguments)],
                    stdout=log,
                    stderr=log,
                    cwd=self.folder,
                    start_new_session=True,
                    env=os.environ
                    | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
                    | {key: str(value) for key, value in environment.items()},
                )
            )
        return self.started[-1]

    def output(self, name):
        return " ".join((self.folder / f"{name}.log").read_text().split())


class InMemory:
    """A whole run in this process, through the real ClientApp and loop."""

    def __init__(self, folder, *, out=None, mods=None, own=None, **settings):
        self.out = out or folder / "out"
        self.parties = share_out(RunSettings(**settings), self.out)
        self.client_settings = {}
        for name, data in self.parties.clients.items():
            write_npz(folder / f"{name}.npz", data)
            self.client_settings[name] = ClientSettings(
                data=folder / f"{name}.npz",
                state=self.out / "clients" / name,
                **{"train_alone": False} | self.parties.choices_of(name) | (own or {}),
            )
        self.mods = mods or {}

    def apps(self):
        return {
            name: client_app(settings, mods=self.mods.get(name, []))
            for name, settings in self.client_settings.items()
        }

    def run(self, grid=None, on_event=lambda event: None):
        """`on_event` hears of the rounds and audits."""

        def listen(event):
            return isinstance(event, Started | Stage) or on_event(event)

        settings, held = self.parties.settings, self.parties.holdings
        with open_run(self.out, settings, resume=True, on_event=listen, holdings=held) as run:
            return run.conduct(grid or MemoryGrid(self.apps()))


def leaky(folder, *, audit=None, **settings):
    """A run that its shadow set shows to leak, and whose only remedy is withdrawal."""
    folder.mkdir(exist_ok=True)
    defaults = {
        "data": save_blobs(folder / "data.npz", 1500, noise=0.6),
        "clients": 4,
        "model": "auto" if "task" in settings else "mlp",
        "rounds": 120,
        "training": {"batch_size": 128, "momentum": 0.5},
        "optimizer": {"name": "adam", "learning_rate": 0.02},
        "remedy": {"name": "none"},
        "audit": {"threshold": 0.02, "cycles": 3, "references": 2, "sealed": 0.75, "folds": False}
        | (audit or {}),
    }
    return InMemory(folder, **defaults | settings)


def withdrawn_at(run, name):
    (ledger,) = run.client_settings[name].state.glob("*/ledger.safetensors")
    return set(load_file(ledger)["withdrawn"])

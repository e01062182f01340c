"""The same idle round of 100,000 parameters, with stock FedAvg on a stock SuperLink."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rounds import CLIENTS, measure
from timing import free_port

APPS = """
import time
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()

@server.main()
def main(grid, context):
    def stamp(*_):
        with open(context.run_config["stamps"], "a") as file:
            print(time.time(), file=file)

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=4, min_available_nodes=4)
    strategy.start(grid, ArrayRecord([np.zeros(100_000, "f4")]), num_rounds=3, evaluate_fn=stamp)

@client.train()
def train(message, context):
    content = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
"""
PROJECT = """
project = { name = "idle", version = "1.0.0", dependencies = [] }
[tool.flwr.app]
publisher = "fedsieve"
components = { serverapp = "apps:server", clientapp = "apps:client" }
config = { stamps = "%s" }
"""


def stock_seconds(folder: Path) -> float:
    app, address, started = folder / "idle", f"127.0.0.1:{free_port()}", []
    app.mkdir()
    (app / "apps.py").write_text(APPS)
    (app / "pyproject.toml").write_text(PROJECT % (folder / "stamps"))
    link = f'[superlink]\ndefault = "t"\nt = {{ address = "{address}", insecure = true }}'
    (folder / "config.toml").write_text(link)

    def start(*command: object, home: Path = folder) -> subprocess.Popen:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"FLWR_HOME": str(home), "PATH": path}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = tuple(map(str, command))
        started.append(subprocess.Popen(command, env=environment, start_new_session=True, **quiet))
        return started[-1]

    try:
        host, port = address.split(":")
        no_installs = "--disable-runtime-dependency-installation"
        start("flower-superlink", "--insecure", no_installs, "--host", host, "--port", port)
        time.sleep(4)
        for node in range(CLIENTS):
            flags = ("--insecure", "--superlink", address, "--port", free_port())
            start("flower-supernode", *flags, home=folder / str(node))
        start("flwr", "run", app, "--stream").wait(600)
    finally:
        for process in started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return float(np.diff(np.loadtxt(folder / "stamps")[1:]).mean())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stock = 1000 * stock_seconds(Path(folder))
    print(
        f"ours {measure('ours', 100_000, 200)['ms']:.1f} ms, SuperLink {stock:.0f} ms", flush=True
    )

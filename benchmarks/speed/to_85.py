"""From launch to 85% on Fashion-MNIST, with five client processes and the same MLP.

Flower gets its quickest set-up: `start_server`, with clients forked from one import of torch.
Each side's local steps and learning rate were chosen on other seeds.
"""

import gzip
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import FEDSIEVE, TEST, TRAIN, free_port, in_process

CLIENTS, GOAL = 5, 0.85
FLOWER = {"steps": 100, "rate": 0.1}
OURS = {"steps": 100, "rate": 0.1, "rounds": 12}


def ours(seed: int, steps: int, rate: float, rounds: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        config, log = Path(name, "run.toml"), Path(name, "out", "rounds.jsonl")
        config.write_text(
            f'data = "{TRAIN}"\ntest = "{TEST}"\nmodel = "mlp"\nseed = {seed}\nrounds = {rounds}\n'
            f"training = {{ local_steps = {steps}, momentum = 0, batch_size = 64 }}\n"
            f"optimizer.learning_rate = {rate}"
        )
        start = time.perf_counter()
        command = [*FEDSIEVE, "run", "--config", config, "--no-audit", "--out", log.parent]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None:
                time.sleep(0.02)
                lines = log.read_text().split("\n")[:-1] if log.exists() else []
                if any(json.loads(line).get("accuracy", 0) >= GOAL for line in lines):
                    run.terminate()
                    return time.perf_counter() - start
    return float("inf")


def flower(seed: int, steps: int, rate: float) -> float:
    start = time.perf_counter()
    with in_process("to_85.py", seed, steps, rate, start_new_session=True) as process:
        reached = b"reached" in process.stdout.readline()
        seconds = time.perf_counter() - start
        os.killpg(process.pid, signal.SIGKILL)
    return seconds if reached else float("inf")


def run_flower(seed: int, steps: int, rate: float) -> None:
    import flwr
    import numpy as np
    import torch
    from torch import nn

    def load(path):
        labels = path.with_name(path.name.replace("images-idx3", "labels-idx1"))
        x, y = (np.frombuffer(gzip.decompress(p.read_bytes()), "u1") for p in (path, labels))
        return torch.tensor(x[16:]).view(-1, 784), torch.tensor(y[8:]).long()

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (x, y), (test_x, test_y), rounds = load(TRAIN), load(TEST), 12
    test_x, address = (test_x - 72.9) / 90, f"127.0.0.1:{free_port()}"
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer, listening = torch.optim.SGD(model.parameters(), rate), multiprocessing.Event()

    def set_weights(arrays):
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))

    def weights():
        return [tensor.numpy() for tensor in model.state_dict().values()]

    def client(number):
        own_x, own_y = (x[number::CLIENTS] - 72.9) / 90, y[number::CLIENTS]
        torch.manual_seed(seed * CLIENTS + number)

        class Learner(flwr.client.NumPyClient):
            def fit(self, parameters, config):
                set_weights(parameters)
                optimizer.param_groups[0]["lr"] = config["rate"]
                for rows in torch.randint(len(own_y), (steps, 64)):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(own_x[rows]), own_y[rows]).backward()
                    optimizer.step()
                return weights(), 1, {}

        listening.wait()
        flwr.client.start_client(server_address=address, client=Learner().to_client())

    def evaluate(number, arrays, config):
        listening.set()
        set_weights(arrays)
        if (model(test_x).argmax(dim=1) == test_y).float().mean() >= GOAL:
            print("reached", flush=True)

    for number in range(CLIENTS):
        multiprocessing.get_context("fork").Process(target=client, args=(number,)).start()
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        initial_parameters=flwr.common.ndarrays_to_parameters(weights()),
        evaluate_fn=evaluate,
        on_fit_config_fn=lambda n: {
            "rate": float(rate * (1 + np.cos(np.pi * (n - 1) / rounds)) / 2)
        },
    )
    config = flwr.server.ServerConfig(rounds)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    print("missed", flush=True)


def main() -> None:
    times = [(ours(seed, **OURS), flower(seed, **FLOWER)) for seed in range(3)]
    print(
        "ours {:.1f} s, Flower {:.1f} s".format(*map(statistics.median, zip(*times, strict=True)))
    )


if __name__ == "__main__":
    run_flower(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

"""The lab's steps per second beside ByzFL's training loop: 20 clients, 4 of them running ALIE."""

import time

import numpy as np
import torch
from timing import TEST, TRAIN, byzfl
from torch.utils.data import DataLoader, TensorDataset

from fedsieve.common.settings import LabSettings
from fedsieve.lab.trial import Bench, Trial

STEPS, HONEST, FAULTY = 300, 16, 4
RECIPE = "arc+nnm+trimmed-mean"


def model(schema):
    return byzfl("fed_framework.models").fc_mnist()


def theirs(bench: Bench) -> float:
    """The loop of byzfl.benchmark.train, on tensors that are in memory and scaled already."""
    peer, (_, shares) = byzfl("fed_framework"), bench.split("dirichlet:0.5", 0)
    shared = {"model_name": "fc_mnist", "device": "cpu", "optimizer_name": "SGD"}
    shared |= {
        "learning_rate": 0.1,
        "weight_decay": 0.0,
        "milestones": [],
        "learning_rate_decay": 1.0,
    }
    own = {"loss_name": "NLLLoss", "LabelFlipping": False, "momentum": 0.9, "nb_labels": 10}
    clients = []
    for part in (bench.samples[rows] for rows in shares[:HONEST]):
        data = TensorDataset(torch.from_numpy(np.asarray(part.x)), torch.from_numpy(part.y))
        loader = {"training_dataloader": DataLoader(data, 32, shuffle=True)}
        clients.append(peer.Client(shared | own | loader | {"store_per_client_metrics": False}))
    stages = [{"name": name, "parameters": {"f": FAULTY}} for name in ("ARC", "NNM", "TrMean")]
    rule = {"pre_agg_list": stages[:2], "aggregator_info": stages[2]}
    server = peer.Server(shared | rule | {"test_loader": DataLoader([]), "validation_loader": None})
    attackers = peer.ByzantineClient({"name": "ALittleIsEnough", "f": FAULTY, "parameters": {}})
    start = time.perf_counter()
    for _ in range(STEPS):
        weights = server.get_dict_parameters()
        for client in clients:
            client.set_model_state(weights)
            client.compute_gradients()
        honest = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(honest + attackers.apply_attack(honest))
    return STEPS / (time.perf_counter() - start)


def main() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    settings = {"model": "steps:model", "rules": ["sieve", RECIPE], "rounds": STEPS}
    bench = Bench.read(LabSettings(data=TRAIN, test=TEST, **settings))
    torch.optim.SGD(model(None).parameters())  # the first optimizer imports much of torch
    for rule in bench.rules:
        start = time.perf_counter()
        bench.run(Trial(rule=rule, attack="alie", partition="dirichlet:0.5", seed=0))
        print(f"ours with {rule}: {STEPS / (time.perf_counter() - start):.1f} steps/s")
    print(f"ByzFL with {RECIPE}: {theirs(bench):.1f} steps/s", flush=True)
    torch.set_num_threads(threads)

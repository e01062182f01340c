"""`Sieved` beside Flower's robust Strategies, in a stock app: flower_strategies.py OUT.jsonl

Clients train an MLP on skewed Fashion-MNIST and return weights. The attackers collude, see the
honest updates, and may try their own on a copy of the Strategy. Finished trials are kept in OUT.
"""

import argparse
import copy
import itertools
import json
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Bulyan, FedAvg, FedMedian, FedTrimmedAvg, MultiKrum
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsieve.common.data import Schema, read_dataset
from fedsieve.common.data.partitions import deal
from fedsieve.lab.attacks import ATTACKS, View
from fedsieve.server import MemoryGrid, Sieved

DATA = Path("/usr/share/datasets/fashion-mnist")
ROUNDS, STEPS, BATCH, RATE, ANCHOR = 30, 10, 32, 0.1, 200
TRIED = ["sign-flip", "label-flip", "mimic", "alie", "ipm", "min-max", "stall"]
TRIED += ["tuned-alie", "tuned-ipm", "tuned-steer"]
HONEST = "honest clients alone"


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def as_record(vector):
    """One array for the model. Each Strategy here treats a weight alike wherever it stands."""
    return ArrayRecord([vector.detach().numpy()])


def as_vector(record):
    return torch.tensor(record["0"].numpy(), dtype=torch.float32)


def trained(model, weights, samples):
    vector_to_parameters(weights.clone(), model.parameters())
    for rows in torch.randint(len(samples), (STEPS, BATCH)).numpy():
        x, y = torch.from_numpy(samples.x[rows]), torch.from_numpy(samples.y[rows])
        gradients = torch.autograd.grad(
            nn.functional.cross_entropy(model(x), y), [*model.parameters()]
        )
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data.sub_(gradient, alpha=RATE)
    return parameters_to_vector(model.parameters()).detach()


def strategies(clients, faulty, by_class):
    made = {
        HONEST: FedAvg,
        "Sieved": lambda: Sieved(FedAvg(), faulty),
        "Sieved, anchor": lambda: Sieved(FedAvg(), faulty, anchor=by_class),
        "FedMedian": FedMedian,
        "FedTrimmedAvg": lambda: FedTrimmedAvg(beta=faulty / clients),
        "MultiKrum": lambda: MultiKrum(
            num_malicious_nodes=faulty, num_nodes_to_select=clients - faulty
        ),
    }
    if clients >= 4 * faulty + 3:  # or it refuses to aggregate
        made["Bulyan"] = lambda: Bulyan(num_malicious_nodes=faulty)
    return made


def trial(data, name, attack_name, clients, partition, seed):
    (train, samples, schema, test), attack, faulty = data, ATTACKS[attack_name], clients // 5
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    anchor, rest = np.split(rng.permutation(len(samples)), [ANCHOR])
    owner = deal(train[rest], rest, partition, clients, rng)
    held = [samples[rest[owner == client]] for client in range(clients)]
    if attack.poison:
        held[-faulty:] = [attack.poison(own, schema) for own in held[-faulty:]]
    held, model, classes = held[: -faulty if name == HONEST else None], network(), {}

    def by_class(arrays, config):
        if (number := config["server-round"]) not in classes:
            parts = (samples[anchor[samples.y[anchor] == label]] for label in range(10))
            classes[number] = [as_record(trained(model, as_vector(arrays), p)) for p in parts]
        return classes[number]

    def reply(message, weights, count):
        content = {"arrays": as_record(weights), "metrics": MetricRecord({"num-examples": count})}
        return Message(RecordDict(content), reply_to=message)

    strategy, memory = strategies(clients, faulty, by_class)[name](), {}
    grid = MemoryGrid({f"{client:02}": ClientApp() for client in range(len(held))})
    weights = parameters_to_vector(model.parameters()).detach().clone()
    for number in range(1, ROUNDS + 1):
        sent = strategy.configure_train(number, as_record(weights), ConfigRecord(), grid)
        sent = sorted(sent, key=lambda message: grid.names()[message.metadata.dst_node_id])
        updates = torch.stack([weights - trained(model, weights, own) for own in held])
        counts = list(map(len, held))

        def aggregated(by, number=number, sent=sent, start=weights, updates=updates, counts=counts):
            replies = list(map(reply, sent, start - updates, counts))
            arrays, _ = by.aggregate_train(number, replies)
            return as_vector(arrays) if arrays else start

        def outcome(rows, start=weights, updates=updates, aggregated=aggregated):
            updates[-faulty:] = rows
            return start - aggregated(copy.deepcopy(strategy))

        if name != HONEST and attack_name != "none":
            # The largest count that passes for an honest one, which every Strategy here accepts.
            counts[-faulty:] = [max(counts)] * faulty
            view = View(updates[-faulty:].clone(), updates[:-faulty], None, outcome, number, memory)
            updates[-faulty:] = attack.forge(view)
        if not (weights := aggregated(strategy)).isfinite().all():
            break
    vector_to_parameters(weights, model.parameters())
    return float((model(torch.from_numpy(test.x)).argmax(dim=1).numpy() == test.y).mean())


def show(results):
    means = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for (name, attack, clients, partition, _), accuracy in results.items():
        means[clients, partition][name][attack].append(100 * accuracy)
    for setting, rows in means.items():
        best = np.mean(rows.pop(HONEST)["none"])
        print(f"\n{setting[0]} clients, {setting[1]}: the honest clients alone reach {best:.1f}")
        for name, attacks in rows.items():
            found = {attack: np.mean(values) for attack, values in attacks.items()}
            calm, worst = found.pop("none"), min(found, key=found.get)
            print(f"{name:16} no attack {calm:.1f}, loses {best - found[worst]:.1f} to {worst}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[5, 20])
    parser.add_argument("--partitions", nargs="+", default=["dirichlet:0.3"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", help="these Strategies")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    train, test = (read_dataset(DATA / f"{n}-images-idx3-ubyte.gz") for n in ("train", "t10k"))
    schema = Schema.fit(train, np.unique(train.labels))
    data = train, schema.encode(train), schema, schema.encode(test)
    options.out.touch()
    results = {tuple(key): value for *key, value in map(json.loads, options.out.open())}
    for seed, clients, partition in itertools.product(
        options.seeds, options.clients, options.partitions
    ):
        names = [n for n in strategies(clients, clients // 5, None) if n in (options.only or [n])]
        pairs = itertools.product([n for n in names if n != HONEST], ["none", *TRIED])
        # Bulyan is very slow. Fewer attacks can only flatter it.
        pairs = [(n, a) for n, a in pairs if n != "Bulyan" or a in ("none", "ipm")]
        for name, attack in [(HONEST, "none"), *pairs]:
            if (key := (name, attack, clients, partition, seed)) not in results:
                results[key] = trial(data, *key)
                with options.out.open("a") as file:
                    print(json.dumps([*key, results[key]]), file=file)
    show(results)


if __name__ == "__main__":
    main()

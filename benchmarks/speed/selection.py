"""`Sieve` beside Flower's MultiKrum, ByzFL's best recipe, and one Gram matrix and weighted sum."""

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.multikrum import select_multikrum
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from timing import byzfl, seconds

from fedsieve.server import History, Sieve

SIZES = [(10, 100_000), (20, 100_000), (200, 100_000), (10, 1_000_000), (50, 1_000_000)]
SIZES += [(10, 11_000_000), (20, 11_000_000)]


def measure(count: int, size: int, device: str = "cpu") -> None:
    faulty, peer = count // 5, byzfl("aggregators")
    rows = torch.randn(count + 1, size, device=device) + 0.1
    anchor, rows, weights = rows[0], rows[1:], torch.rand(count, device=device)
    history = History(np.zeros((count, Sieve.history_columns)))
    replies = [
        RecordDict({"a": ArrayRecord({"w": Array(row)}), "m": MetricRecord({"num-examples": 1})})
        for row in rows.cpu()
    ]
    # Taking an element waits for a GPU to finish.
    works = {
        "alone": lambda: float(Sieve(faulty)(rows, anchor=anchor).mean[0]),
        "with history": lambda: float(Sieve(faulty)(rows, history=history).mean[0]),
        "limit": lambda: float((rows @ rows.T)[0, 0] + (weights @ rows)[0]),
        "MultiKrum": lambda: aggregate_arrayrecords(
            select_multikrum(replies, faulty, count - faulty), "num-examples"
        ),
        "ByzFL": lambda: float(peer.TrMean(faulty)(peer.NNM(faulty)(peer.ARC(faulty)(rows)))[0]),
    }
    times = {name: 1000 * seconds(work, 0.7) for name, work in works.items()}
    print(
        f"{count} x {size:,}:", ", ".join(f"{k} {v:.2f} ms" for k, v in times.items()), flush=True
    )


def main() -> None:
    for device in ["cpu", *(["cuda"] * torch.cuda.is_available())]:
        print(device)
        for count, size in SIZES:
            measure(count, size, device)

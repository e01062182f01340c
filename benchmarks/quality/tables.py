"""Default runs on tables, beside scikit-learn on the pooled rows: tables.py DATA [NAME...]

A quarter of each table is the test set. `unequal` is Adult with 5% positives, at five clients of
very different sizes. SEEDS in the environment lists the seeds, and AUDIT=1 turns the audit on.
"""

import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peers
from sets import FRESH, NUMBERS, TUNED
from sklearn.metrics import average_precision_score

from fedsieve import api

SIZES = [20_000, 2000, 200, 200, 200]


def federated(data, test, seed, is_number=False):
    with TemporaryDirectory() as out:
        task = "regression" if is_number else "classification"
        audit = {"enabled": bool(os.environ.get("AUDIT"))}
        held = {} if isinstance(data, list) else {"test": test}
        summary = api.run(
            out, data=data, label="outcome", task=task, seed=seed, audit=audit, **held
        )
        suspect = max(client.suspect / client.asked for client in summary.clients.values())
        note = f"{summary.verdict}, {summary.rounds} rounds, suspect {suspect:.0%}"
        return api.Predictor(out)(test), note


def pooled(table, seed, is_number):
    table = table.sample(frac=1, random_state=seed)
    test, train = table[: len(table) // 4], table[len(table) // 4 :]
    ours, note = federated(train, test, seed, is_number)
    found = {"fedsieve": ours} | peers.predictions(train, test, is_number, seed)
    return {name: peers.score(test.outcome, p) for name, p in found.items()}, note


def unequal(table, seed):
    """Average precision, on the rows that no client holds."""
    is_kept = np.random.default_rng(seed).random(len(table)) < 0.167
    table = table[(table.outcome == 0) | is_kept].sample(frac=1, random_state=seed)
    ends = np.cumsum([0, *SIZES, len(table)])
    *clients, test = (table[start:end] for start, end in pairwise(ends))
    ours, note = federated(clients, test, seed)
    alone = [peers.predictions(own, test, False, seed) for own in clients]

    def precision(chances):
        return average_precision_score(test.outcome, chances[:, 1])

    best = {name: max(precision(own[name]) for own in alone) for name in alone[0]}
    return {"fedsieve": precision(ours)} | best, note


if __name__ == "__main__":
    data, tables = Path(sys.argv[1]), TUNED | FRESH
    for name in sys.argv[2:] or [*tables, "unequal"]:
        table, start = tables.get(name, tables["adult"])(data), time.monotonic()
        runs = [
            pooled(table, seed, name in NUMBERS) if name in tables else unequal(table, seed)
            for seed in map(int, os.environ.get("SEEDS", "0 1 2").split())
        ]
        means = {key: np.mean([scores[key] for scores, _ in runs]) for key in runs[0][0]}
        gaps = [s["fedsieve"] - max(s["trees"], s["linear"]) for s, _ in runs]
        print(
            f"{name}, {len(table)} rows:",
            *(f"{key} {mean:.4f}," for key, mean in means.items()),
            f"gaps by seed {np.round(gaps, 4)}, {time.monotonic() - start:.0f} s",
            [note for _, note in runs],
            flush=True,
        )

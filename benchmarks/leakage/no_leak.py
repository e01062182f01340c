"""How often a model that cannot leak is held back: no_leak.py CLIENTS SAMPLES_EACH [TRIALS]

Each trial is a whole run with the default audit, on new data. Its steps are too small to change a
weight, so the model knows nothing of any sample.
"""

import logging
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fedsieve.api.splitting import share_out
from fedsieve.client import client_app
from fedsieve.common.settings import ClientSettings, RunSettings
from fedsieve.server import MemoryGrid, open_run

FEATURES = 8


def trial(folder: Path, clients: int, samples: int, seed: int) -> str:
    rng, files = np.random.default_rng(seed), {}
    for name, count in {f"client-{i + 1}": samples for i in range(clients)}.items():
        x = rng.normal(size=(count, FEATURES)).astype(np.float32)
        files[name] = folder / f"{name}.npz"
        np.savez(files[name], x=x, y=x[:, 0] + rng.normal(size=count) > 0)
    settings = RunSettings(
        data=list(files.values()), seed=seed, rounds=1, optimizer={"learning_rate": 1e-20}
    )
    parties = share_out(settings)
    apps = {
        name: client_app(
            ClientSettings(
                data=path, state=folder / name, train_alone=False, **parties.choices_of(name)
            )
        )
        for name, path in files.items()
    }
    with open_run(folder / "run", parties.settings, holdings=parties.holdings) as run:
        summary = run.conduct(MemoryGrid(apps))
    first = min(summary.audits, key=lambda audit: audit.cycle)
    left_out = ", a client left out" * bool(summary.audits[-1].remedy.left_out)
    return f"by {first.decided_by}: first {first.verdict}, at last {summary.verdict}{left_out}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    clients, samples, trials = map(int, [*sys.argv[1:], 100][:3])
    outcomes = Counter()
    for seed in range(trials):
        with TemporaryDirectory() as folder:
            outcomes[trial(Path(folder), clients, samples, seed)] += 1
    print(f"{clients} clients of {samples}:", dict(outcomes))

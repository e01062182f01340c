"""What an outside attacker finds after each defence: python benchmarks/leakage/measure.py --help

Every model is trained by `fedsieve run`. Results are added to results.jsonl in --out.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tomli_w
import torch
from attacker import Attacker, confidence

from fedsieve.api.splitting import share_out
from fedsieve.common.data import read_dataset, write_npz
from fedsieve.common.settings import RunSettings, load_settings
from fedsieve.server.run.saved import SavedModel

NO_AUDIT = {"audit": {"enabled": False}}
REMEDIES = {
    **{f"{rounds} rounds": {"rounds": rounds} for rounds in (250, 120)},
    **{f"sgld {t:g}": {"remedy": {"name": "sgld", "temperature": t}} for t in (2e-5, 1e-4)},
    "dp-sgd": {"remedy": {"name": "dp-sgd", "noise_multiplier": 0.6, "max_grad_norm": 3}},
}


class Experiment:
    """The clients hold `members` samples. As many `others` are never trained on."""

    def __init__(self, options: argparse.Namespace, seed: int) -> None:
        self.folder, self.seed = options.out / f"seed-{seed}", seed
        self.model = options.model
        data = read_dataset(options.data, label=options.label)
        _, first = np.unique(np.reshape(data.x, (len(data), -1)), axis=0, return_index=True)
        order = np.random.default_rng(seed).permutation(first)
        ends = np.cumsum([options.members, options.members, options.shadow, options.test])
        names = ("data", "others", "shadow", "test")
        self.parts = dict(zip(names, (data[rows] for rows in np.split(order, ends)), strict=False))
        self.parts["fewer"] = self.parts["data"][np.arange(options.members) % 5 > 0]
        for name, part in self.parts.items():
            write_npz(self.folder / f"{name}.npz", part)

    def run(self, name: str, changes: dict) -> tuple[RunSettings, SavedModel]:
        files = {part: f"{part}.npz" for part in ("data", "shadow", "test")}
        config, out = self.folder / f"{name}.toml", self.folder / name
        config.write_text(tomli_w.dumps(files | {"seed": self.seed, "model": self.model} | changes))
        command = [sys.executable, "-m", "fedsieve.cli", "run", "--config", config, "--out", out]
        result = subprocess.run([*command, "--resume"], capture_output=True, text=True)
        if result.returncode not in (0, 3):
            sys.exit(result.stdout + result.stderr)
        return load_settings(RunSettings, config, {}), SavedModel.read(out)

    def attacker(self, settings: RunSettings) -> Attacker:
        parties = share_out(settings)
        holdings, method = parties.holdings, parties.settings.method(0)
        # One learner with all the clients' batches and noise trains as they do together.
        recipe = method.recipe.model_copy(
            update={
                "batch_size": method.recipe.batch_size * settings.clients,
                "noise_multiplier": method.recipe.noise_multiplier * settings.clients**0.5,
            }
        )
        own, others = (holdings.schema.encode(self.parts[name]) for name in ("data", "others"))
        pool = own + others + holdings.shadow.samples
        return Attacker(pool, holdings.schema, method.model_copy(update={"recipe": recipe}))

    def measure(self, name: str, changes: dict, plain: Attacker) -> dict:
        settings, saved = self.run(name, changes)
        summary, own = saved.summary, self.parts["data"]
        informed = self.attacker(settings) if "remedy" in changes or "rounds" in changes else None
        target = confidence(saved.build(saved.note.model, plain.schema), plain.pool)
        place = np.arange(len(plain.pool))
        member, judged = place < len(own), place < 2 * len(own)
        gone = np.zeros_like(member)
        gone[member] = np.isin(own.rows, withdrawn_rows(saved.path.parent))
        if name == "random":
            gone[member] = ~np.isin(own.rows, self.parts["fewer"].rows)
        references = informed.references if informed else plain.references
        if withdrawals := sum(bool(audit.remedy.withdraw) for audit in summary.audits):
            references = plain.repeating([gone.sum() / len(own) / withdrawals] * withdrawals)
        return {
            "seed": self.seed,
            "defence": name,
            "verdict": summary.verdict,
            "cycles": len(summary.audits),
            "accuracy": 100 * summary.accuracy,
            "withdrawn": 100 * gone.sum() / len(own),
            "original": plain.best(target, plain.references, judged, member),
            "remaining": plain.best(target, plain.references, judged & ~gone, member),
            "informed": plain.best(target, references, judged, member),
            "audits": [[a.leakage, a.calibration_error] for a in summary.audits],
        }


def withdrawn_rows(run: Path) -> list[int]:
    rows = []
    for path in run.glob("clients/*/*/samples.csv"):
        with path.open() as file:
            rows += [int(row[0]) for row in csv.reader(file) if row[-1] == "withdrawn"]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--label")
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for name, count in {"members": 3000, "shadow": 6000, "test": 10_000}.items():
        parser.add_argument(f"--{name}", type=int, default=count)
    parser.add_argument("--remedies", action="store_true", help="also the other defences")
    options = parser.parse_args()
    torch.set_num_threads(1)
    defences = {"none": NO_AUDIT, "default": {}}
    if options.remedies:
        defences["random"] = NO_AUDIT | {"data": "fewer.npz"}
        defences |= {name: NO_AUDIT | changes for name, changes in REMEDIES.items()}
    for seed in options.seeds:
        experiment = Experiment(options, seed)
        plain = experiment.attacker(experiment.run("none", NO_AUDIT)[0])
        for name, changes in defences.items():
            line = json.dumps(experiment.measure(name, changes, plain))
            print(line, flush=True)
            with (options.out / "results.jsonl").open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()

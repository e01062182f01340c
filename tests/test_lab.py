import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import ROOT, InMemory, fedsieve, rounds_of, save_blobs, summary_of

from fedsieve.common.data import Dataset
from fedsieve.common.data.dataset import Cells
from fedsieve.common.data.partitions import deal
from fedsieve.common.errors import InputError
from fedsieve.common.settings import LabSettings
from fedsieve.lab.attacks import ATTACKS, View
from fedsieve.lab.trial import Bench, Trial

EXTENSIONS = "examples.extensions"


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("digits"), load_digits(return_X_y=True)
    np.savez(folder / "train.npz", x=x[::2].reshape(-1, 8, 8), y=y[::2])
    np.savez(folder / "test.npz", x=x[1::2].reshape(-1, 8, 8), y=y[1::2])
    return {"data": folder / "train.npz", "test": folder / "test.npz"}


@pytest.fixture(scope="module")
def trial(digits):
    rules = ["sieve", "mean", "rank"]
    bench = Bench.read(
        LabSettings(**digits, model="mlp", rules=rules, clients=10, attackers=3, rounds=50)
    )

    def run(rule, attack, partition="dirichlet:1"):
        return bench.run(Trial(rule=rule, attack=attack, partition=partition, seed=0))

    return run


BREAK_THE_MEAN = [
    "sign-flip",
    "ipm",
    "decoy",
    "on-off",
    "tuned-ipm",
    "tuned-steer",
    "stall",
    "frame",
]
STAND_OUT = ["scale", "noise", "nan", "free-rider"]


@pytest.mark.parametrize("attack", BREAK_THE_MEAN)
def test_sieve_survives(trial, attack):
    assert trial("mean", attack).accuracy < 0.6 < 0.78 < trial("sieve", attack).accuracy


@pytest.mark.parametrize("attack", [*STAND_OUT, "label-flip", "min-max"])
def test_sieve_finds_attackers_that_the_mean_outlasts(trial, attack):
    outcome = trial("sieve", attack)
    assert outcome.attackers_suspect > (0.95 if attack in STAND_OUT else 0.4)
    assert outcome.honest_suspect < 0.02


@pytest.mark.parametrize(
    "attack", sorted(ATTACKS.keys() - {*BREAK_THE_MEAN, *STAND_OUT, "label-flip", "min-max"})
)
def test_sieve_loses_nothing_to_the_mean_under_attacks_that_hardly_work(trial, attack):
    assert trial("sieve", attack).accuracy > trial("mean", attack).accuracy - 0.02


def test_a_decoy_breaks_rank(trial):
    assert trial("rank", "decoy").accuracy < 0.6


def test_the_backdoor_works_on_a_plain_mean(trial):
    assert trial("mean", "backdoor").backdoor > 0.5 > trial("mean", "none").backdoor


def test_no_honest_client_is_dropped_for_nothing(trial):
    assert trial("sieve", "none", "iid").honest_suspect < 0.02


def test_classes_that_one_client_each_holds_are_learned(digits):
    bench = Bench.read(
        LabSettings(**digits, model="mlp", rules=["sieve", "mean"], clients=10, attackers=2)
    )
    sieved, plain = (
        bench.run(Trial(rule=rule, attack="none", partition="label", seed=0)).accuracy
        for rule in bench.rules
    )
    assert sieved > plain - 0.03  # a lost class would cost 0.1


def view():
    honest = torch.from_numpy(np.random.default_rng(0).normal(1, 1, (8, 30)))
    return View(
        honest[:2], honest, honest[3], lambda rows: torch.cat([honest, rows]).mean(dim=0), 1
    )


def test_min_max_stops_at_the_honest_diameter():
    seen = view()
    farthest = (seen.honest - ATTACKS["min-max"].forge(seen)).norm(dim=1).max()
    assert farthest == pytest.approx(torch.cdist(seen.honest, seen.honest).max())


def test_stall_cancels_the_mean_with_rows_that_differ():
    seen = view()
    rows = ATTACKS["stall"].forge(seen)
    assert seen.outcome(rows).norm() < 1e-9
    assert torch.dist(*rows) > 1


def test_partitions():
    labels, rng = np.repeat(list("abcd"), 200), np.random.default_rng(0)
    users = rng.integers(30, size=(800, 1)).astype(str)
    data = Dataset.table("data", {"user": Cells.of(users[:, 0])}, labels, np.arange(800))

    def owners(partition, clients=4):
        return deal(data, np.arange(800), partition, clients, rng)

    def largest_class_share(owner):
        counts = [np.unique(labels[owner == c], return_counts=True)[1] for c in range(4)]
        return np.mean([count.max() / count.sum() for count in counts])

    assert np.bincount(owners("iid")).tolist() == [200] * 4
    shares = [largest_class_share(owners(p)) for p in ("iid", "dirichlet:0.1", "label")]
    assert shares[0] < 0.35 < 0.5 < shares[1] <= shares[2] == 1
    assert set(owners("sole:B")[labels == "b"]) == {0}
    assert len(set(zip(users[:, 0], owners("column:User"), strict=True))) == 30
    with pytest.raises(InputError, match="no sample"):
        owners("column:user", clients=31)


def test_a_sweep_with_extensions_resumes_and_grows(tmp_path, digits):
    def sweep(**changes):
        settings = {key: str(path) for key, path in digits.items()} | {
            "clients": 5,
            "attackers": 1,
            "rounds": 10,
            "attacks": ["none", f"{EXTENSIONS}.attack:against_the_signs"],
        }
        lines = [f"{key} = {json.dumps(value)}" for key, value in (settings | changes).items()]
        rank = f'{{ name = "rank", distance = "{EXTENSIONS}.distance:manhattan" }}'
        lines.append(f'rules = ["sieve", "{EXTENSIONS}.rule:shortest", {rank}]')
        (tmp_path / "sweep.toml").write_text("\n".join(lines))
        return fedsieve("lab", tmp_path / "sweep.toml", "--out", tmp_path / "out", cwd=ROOT)

    first, log = sweep(), tmp_path / "out" / "outcomes.jsonl"
    assert first.returncode == 0, first.stdout
    *kept, lost = log.read_text().splitlines(keepends=True)
    log.write_text("".join(kept) + lost[:20])
    assert sweep(seeds=[0, 1]).returncode == 0
    lines = log.read_text().splitlines(keepends=True)
    assert lines[:7] == kept
    assert lost in lines
    with (tmp_path / "out" / "results.csv").open() as file:
        assert len(list(csv.DictReader(file))) == len(lines) == 2 * (2 + 3 * 2)
    assert (tmp_path / "out" / "heatmaps.png").read_bytes().startswith(b"\x89PNG")
    assert "rounds was 10 and is now 11" in sweep(rounds=11).stdout


def test_an_attack_and_a_rule_of_ones_own_in_real_processes(tmp_path):
    save_blobs(tmp_path / "data.npz", 600)
    settings = (
        f'data = "data.npz"\nrule.name = "{EXTENSIONS}.rule:shortest"\npartition = "dirichlet:5"'
    )
    (tmp_path / "run.toml").write_text(settings)
    flags = ["--attack", f"{EXTENSIONS}.attack:against_the_signs", "--attackers", 2, "--rounds", 20]
    result = fedsieve(
        "run",
        "--config",
        tmp_path / "run.toml",
        *flags,
        "--model=mlp",
        "--no-audit",
        "--out",
        tmp_path / "out",
        cwd=ROOT,
    )
    assert result.returncode == 0, result.stdout
    assert set(rounds_of(tmp_path / "out")[0]["suspect"]) == {"client-4", "client-5"}
    assert summary_of(tmp_path / "out")["accuracy"] > 0.9


def test_a_strategy_and_a_score_of_ones_own(tmp_path):
    steps = []

    def watch(message, context, honest):
        steps.append(message.content["arrays"]["trainable"].numpy())
        return honest(message, context)

    summary = InMemory(
        tmp_path,
        mods={"client-1": [watch]},
        data=save_blobs(tmp_path / "data.npz", 1500, noise=0.6),
        rounds=300,
        strategy=f"{EXTENSIONS}.strategy:SignsOnly",
        audit={
            "score": f"{EXTENSIONS}.score:low_loss",
            "cycles": 1,
            "references": 2,
            "folds": False,
        },
    ).run()
    assert np.median(np.abs(steps[1] - steps[0])) == pytest.approx(0.3 * 0.01, rel=1e-3)
    assert summary.audits[0].leakage > summary.audits[0].chance


def test_the_strategy_in_ones_own_apps():
    command = [sys.executable, ROOT / "examples" / "own_apps.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(output.split()[-1]) > 0.9

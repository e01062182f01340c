"""The commands, as a user runs them."""

import csv
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    assert_each_round_once,
    blobs,
    count_rounds,
    fedsieve,
    processes_naming,
    rounds_of,
    save_blobs,
    summary_of,
    wait_until,
)

LEAKY = """
data = "data.npz"
clients = 3
rounds = 100
training = { batch-size = 128, momentum = 0.5 }
optimizer = { name = "Adam", learning-rate = 0.02 }
audit = { threshold = 0.01, cycles = 2, references = 2, folds = false }
remedy = { name = "none" }
network.checkpoint-every = 0.05
"""


@pytest.fixture
def leaky(tmp_path):
    """The arguments of a run that fails its audit."""
    save_blobs(tmp_path / "data.npz", 1500, noise=0.6)
    (tmp_path / "run.toml").write_text(LEAKY)
    (tmp_path / "tmp").mkdir()
    return "run", "--config", tmp_path / "run.toml"


def assert_nothing_left(folder):
    wait_until(lambda: not processes_naming(folder / "tmp"), 30)
    assert not list((folder / "tmp").glob("fedsieve-*"))


@pytest.mark.slow
def test_demo_beside_a_users_own_modules(tmp_path):
    for name in ("server", "client", "common"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    result = fedsieve("demo", "--out", "out", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "mislabelled" in result.stdout
    summary, rounds = summary_of(tmp_path / "out"), rounds_of(tmp_path / "out")
    first, *_, last = summary["audits"]
    assert (summary["format"], summary["verdict"]) == (3, "passed")
    assert first["verdict"] != "passed"
    assert last["leakage"] < first["leakage"]
    assert summary["accuracy"] >= 0.9
    assert np.mean(["client-7" in line["suspect"] for line in rounds]) >= 0.95
    assert "passed its audit" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_a_run_killed_at_any_stage_resumes_bit_for_bit(tmp_path, processes, leaky):
    calm = fedsieve(*leaky, "--out", tmp_path / "calm")
    assert calm.returncode == 3, calm.stdout
    assert "Try fewer --rounds" in calm.stdout

    out = tmp_path / "killed"
    stages = [
        lambda: (out / "run.json").exists(),
        lambda: count_rounds(out) >= 60,
        lambda: (out / "state" / "reference-0.safetensors").exists(),
        lambda: (out / "state" / "revision-1.safetensors").exists(),
        lambda: count_rounds(out) >= 150,
        lambda: count_rounds(out) == 200,
    ]
    for reached in stages:
        run = processes.start("run", *leaky, "--out", out, "--resume", TMPDIR=tmp_path / "tmp")
        wait_until(reached)
        run.kill()
        assert run.wait() == -signal.SIGKILL
        assert_nothing_left(tmp_path)

    assert "--resume" in fedsieve(*leaky, "--out", out).stdout
    assert (
        "rounds was 100 and is now 7"
        in fedsieve(*leaky, "--out", out, "--resume", "--rounds", 7).stdout
    )
    for _ in range(2):  # a finished run just says how it ended
        assert processes.start("run", *leaky, "--out", out, "--resume").wait() == 3
    np.testing.assert_equal(
        *(load_file(f / "unreleased.safetensors") for f in (out, tmp_path / "calm"))
    )
    assert_each_round_once(out, 100)
    assert summary_of(out) == summary_of(tmp_path / "calm")

    predicted = fedsieve(
        "predict", out, "--data", tmp_path / "data.npz", "--out", tmp_path / "p.csv"
    )
    assert predicted.returncode == 0
    assert "not released" in predicted.stdout


def test_ctrl_c_leaves_no_process_behind(tmp_path, processes, leaky):
    run = processes.start("run", *leaky, "--rounds", 10**6, "--out", "out", TMPDIR=tmp_path / "tmp")
    wait_until(lambda: count_rounds(tmp_path / "out") > 5)
    assert len(processes_naming(tmp_path / "tmp")) == 4  # the launcher and three clients
    assert "another process" in fedsieve(*leaky, "--out", tmp_path / "out", "--resume").stdout
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait(30) == 130
    assert_nothing_left(tmp_path)
    assert "Traceback" not in processes.output("run")


def test_a_table_from_training_to_prediction(tmp_path):
    x, y = blobs(400)
    names = ["=cmd()", "<b>bold</b>", "plain", "$x$"]
    with (tmp_path / "data.csv").open("w") as file:
        csv.writer(file).writerows(
            [
                [*(f"x{i}" for i in range(40)), "Kind"],
                *([*r, names[k]] for r, k in zip(x, y, strict=True)),
            ]
        )
    flags = ["--data", "data.csv", "--label", "kind", "--rounds", 50, "--no-audit"]
    run = fedsieve("run", *flags, "--attack", "nan", "--out", "out", cwd=tmp_path)
    assert run.returncode == 0, run.stdout
    assert summary_of(tmp_path / "out")["verdict"] == "skipped"
    assert summary_of(tmp_path / "out")["clients"]["client-5"]["rejected"] == 50
    assert run.stdout.count("Rejected the reply of client-5: NaN") == 1

    assert (
        fedsieve("predict", "out", "--data", "data.csv", "--out", "p.csv", cwd=tmp_path).returncode
        == 0
    )
    with (tmp_path / "p.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (
        np.mean([float(row[f"p_{names[k]}"]) > 0.5 for row, k in zip(rows, y, strict=True)]) > 0.9
    )
    assert {row["prediction"] for row in rows} == {"'=cmd()", *names[1:]}
    weights = load_file(tmp_path / "out" / "model.safetensors")
    assert (weights["hidden.0.bias"].shape, weights["head.bias"].shape) == ((128,), (4,))

    summary = summary_of(tmp_path / "out")
    summary["clients"]["<script>$\\x$"] = summary["clients"]["client-1"]
    (tmp_path / "out" / "summary.json").write_text(json.dumps(summary))
    assert fedsieve("report", tmp_path / "out").returncode == 0
    assert "<script>" not in (tmp_path / "out" / "report.html").read_text()
    (tmp_path / "out" / "summary.json").write_text(json.dumps(summary | {"format": 4}))
    assert "upgrade fedsieve" in fedsieve("report", tmp_path / "out").stdout


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--data", "absent.npz", "--clients", 0], "absent.npz does not exist"),
        (["--data", "data.npz", "--max-faulty", 3], "needs 7 clients"),
        (["--config", "typo.toml"], "audit.treshold: no such setting"),
        (["--config", "data.npz"], "cannot read data.npz"),
        (["--data", "data.npz", "--model", "mpl"], "unknown model 'mpl'"),
        (["--data", "data.npz", "--clients", 90], "too few for 90 clients"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_the_folder_usable(tmp_path, flags, named):
    save_blobs(tmp_path / "data.npz", 100)
    (tmp_path / "typo.toml").write_text("[audit]\ntreshold = 0.1")
    result = fedsieve("run", *flags, "--out", "out", cwd=tmp_path)
    assert result.returncode == 2
    assert named in result.stdout
    assert not list(tmp_path.glob("out/*"))


def test_settings_are_checked_without_importing_torch():
    code = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules));"
        "from fedsieve.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "run", "--out", "unused", "--rounds", "0"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "False\n"

"""The CUDA path gives what the CPU's does."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import InMemory, fedsieve, leaky, save_blobs, summary_of

from fedsieve.common.errors import InputError
from fedsieve.common.task.devices import find_device
from fedsieve.server import Baseline, Rank, Sieve

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(InputError, match="torch finds"):
        find_device("cuda:99")


@needs_cuda
@pytest.mark.parametrize(
    "rule", [Sieve(2), Rank(keep=8), Baseline("arc+nnm+trimmed-mean", 2), Baseline("fltrust", 2)]
)
def test_selection(rule):
    rows = torch.randn(11, 50_000, generator=torch.Generator().manual_seed(0)) + 0.1
    rows[:2] *= -9
    here, there = (rule(on[:-1], anchor=on[-1]) for on in (rows, rows.cuda()))
    assert here.trusted.tolist() == there.trusted.tolist()
    torch.testing.assert_close(here.mean, there.mean.cpu())


def dropping(schema):
    layers = torch.nn.Linear(40, 64), torch.nn.Dropout(), torch.nn.Linear(64, 4)
    return torch.nn.Sequential(*layers)


@needs_cuda
def test_training_and_references(tmp_path):
    settings = {"optimizer": {"learning_rate": 0.3}, "rounds": 100, "audit": {"cycles": 2}}
    runs = [leaky(tmp_path / device, device=device, **settings) for device in ("cpu", "cuda")]
    here, there = (run.run() for run in runs)
    assert len(here.audits) == len(there.audits) == 2
    assert there.audits[0].auc.value == pytest.approx(here.audits[0].auc.value, abs=0.01)
    assert there.accuracy == pytest.approx(here.accuracy, abs=0.03)


@needs_cuda
@pytest.mark.parametrize("remedy", [{}, {"name": "sgld"}, {"name": "dp-sgd"}])
def test_dropout_and_remedies(tmp_path, remedy):
    data, models = save_blobs(tmp_path / "data.npz", 1000), []
    for name in "ab":
        settings = {"model": "test_cuda:dropping", "device": "cuda", "rounds": 40, "remedy": remedy}
        run = InMemory(tmp_path / name, data=data, audit={"enabled": False}, **settings)
        assert run.run().accuracy > 0.9
        models.append(load_file(run.out / "model.safetensors")["0.weight"])
    assert np.array_equal(*models) == (remedy.get("name") != "dp-sgd")


@needs_cuda
def test_real_processes(tmp_path):
    flags = ["--data", save_blobs(tmp_path / "data.npz", 1000), "--device", "cuda", "--rounds", 50]
    result = fedsieve(
        "run", *flags, "--attack", "tuned-ipm", "--no-audit", "--out", tmp_path / "out"
    )
    assert result.returncode == 0, result.stdout
    assert summary_of(tmp_path / "out")["accuracy"] > 0.9
    flags = ["--data", tmp_path / "data.npz", "--device", "cuda", "--out", tmp_path / "p.csv"]
    assert fedsieve("predict", tmp_path / "out", *flags).returncode == 0

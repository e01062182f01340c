"""Ordinary models that are unlike the built-in ones: each trains, or is refused with the cause."""

import numpy as np
import pytest
import torch
from support import InMemory, blobs, fedsieve
from torch import nn
from torch.nn import functional

from fedsieve import api
from fedsieve.common.errors import InputError

pytestmark = pytest.mark.usefixtures("fewer_resamples")


class Wrapped(nn.Module):
    def __init__(self, call, outputs=2):
        super().__init__()
        self.body, self.call = nn.Linear(40, outputs), call

    def forward(self, x):
        return self.call(self, x)


def single(schema):
    return nn.Linear(40, 1)


def flat_single(schema):
    return Wrapped(lambda self, x: self.body(x)[:, 0], 1)


def probability(schema):
    return nn.Sequential(nn.Linear(40, 1), nn.Sigmoid())


def wide(schema):
    return nn.Linear(40, 7)


def lazy(schema):
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(schema.outputs))


def bfloat(schema):
    return Wrapped(lambda self, x: self.body(x.bfloat16())).bfloat16()


def double(schema):
    return nn.Linear(40, 2).double()


def auxiliary(schema):
    return Wrapped(lambda self, x: (self.body(x), x) if self.training else self.body(x))


def named_outputs(schema):
    return Wrapped(lambda self, x: {"features": x, "logits": self.body(x)})


def broken_in_training(schema):
    return Wrapped(lambda self, x: self.body(x[:, 1:] if self.training else x))


def detached(schema):
    return Wrapped(lambda self, x: self.body(x).detach())


def bag(schema):
    return nn.Sequential(nn.EmbeddingBag(20, 8), nn.Linear(8, schema.outputs))


def logistic(outputs, labels):
    targets = labels.to(outputs.dtype)
    return functional.binary_cross_entropy_with_logits(outputs[:, 0], targets, reduction="none")


def of_probability(outputs, labels):
    targets = labels.to(outputs.dtype)
    return functional.binary_cross_entropy(outputs[:, 0], targets, reduction="none")


def weighted(outputs, labels):
    return functional.cross_entropy(outputs, labels, torch.tensor([1.0, 3.0]), reduction="none")


def averaged(outputs, labels):
    return functional.cross_entropy(outputs, labels)


def run_of(folder, model, loss=None, x=None, **settings):
    features, y = blobs(600)
    x = features if x is None else x
    np.savez(folder / "data.npz", x=x, y=y % 2)
    settings |= {"model": f"test_models:{model.__name__}", "clients": 3, "rounds": 60}
    settings |= {"loss": f"test_models:{loss.__name__}"} if loss else {}
    audit, network = {"cycles": 1, "references": 2}, {"checkpoint_every": 0}
    return InMemory(folder, data=folder / "data.npz", audit=audit, network=network, **settings)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (single, logistic),
        (single, None),
        (flat_single, None),
        (lazy, None),
        (bfloat, None),
        (double, None),
        (auxiliary, None),
        (named_outputs, None),
        (lazy, weighted),
    ],
)
def test_it_trains_resumes_and_predicts(tmp_path, model, loss):
    run = run_of(tmp_path, model, loss, optimizer={"name": "Adam", "learning_rate": 0.02})
    with pytest.raises(ZeroDivisionError):
        run.run(on_event=lambda event: 1 / (30 - event.round))
    summary = run.run()
    x, y = blobs(600)
    predicted = api.Predictor(run.out, model=model)(x)
    assert min(summary.accuracy, summary.metrics["auc"]) > 0.95
    assert np.mean(predicted.argmax(axis=1) == y % 2) > 0.95
    np.testing.assert_allclose(predicted.sum(axis=1), 1)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "uint16"])
def test_tokens_of_any_width_reach_an_embedding(tmp_path, dtype):
    x = np.random.default_rng(0).integers(10, size=(600, 6)) + 10 * (blobs(600)[1][:, None] % 2)
    assert run_of(tmp_path, bag, x=x.astype(dtype), standardise=False).run().accuracy > 0.9


@pytest.mark.parametrize(
    ("model", "loss", "named"),
    [
        (wide, None, "gives 7 outputs for each sample, but the data has 2 classes"),
        (probability, of_probability, "must give the logit"),
        (broken_in_training, None, "in training: mat1 and mat2"),
        (detached, None, "in training: .*does not require grad"),
        (lazy, averaged, "one value per sample"),
        (bag, None, "set standardise = false"),
    ],
)
def test_a_misfit_is_refused_before_the_first_round(tmp_path, model, loss, named):
    with pytest.raises(InputError, match=named):
        run_of(tmp_path, model, loss).run(on_event=pytest.fail)


ONLY_AT_THE_SERVER = """
import sys, torch
def model(schema):
    if "launcher" in sys.argv[0]:
        raise KeyError("no licence on this machine")
    return torch.nn.Linear(40, 4)
"""


def test_run_ends_at_once_when_its_own_clients_cannot_join(tmp_path):
    (tmp_path / "nets.py").write_text(ONLY_AT_THE_SERVER)
    np.savez(tmp_path / "data.npz", **dict(zip("xy", blobs(300), strict=True)))
    result = fedsieve(
        "run", "--data", "data.npz", "--model", "nets:model", "--out", "o", cwd=tmp_path
    )
    assert result.returncode in (1, 2)
    assert "no licence on this machine" in result.stdout


def test_so_does_a_run_whose_clients_are_in_this_process(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("no room")

    np.savez(tmp_path / "data.npz", **dict(zip("xy", blobs(300), strict=True)))
    monkeypatch.setattr("fedsieve.client.participant.Ledger", fail)
    monkeypatch.setattr("__main__.linear", lambda schema: nn.Linear(40, 4), raising=False)
    with pytest.raises(api.RunError, match=r"client-. cannot take part: OSError"):
        api.run(tmp_path / "out", data=tmp_path / "data.npz", model="__main__:linear")

"""Weights that may have seen the clients' data pass only where that can be measured."""

import copy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from support import InMemory, blobs, save_blobs
from torch import nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.settings import ServerSettings
from fedsieve.common.task.building import task_for
from fedsieve.server.run.origin import Start

pytestmark = pytest.mark.usefixtures("fewer_resamples")


def network(schema=None):
    return nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 4))


def trained():
    torch.manual_seed(0)
    model, (x, y) = network(), map(torch.from_numpy, blobs(300, noise=0.5))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


TRAINED, FRESH = trained(), network()


def loaded(schema):
    return copy.deepcopy(TRAINED)


def with_new_head(schema):
    return nn.Sequential(copy.deepcopy(TRAINED[0]), nn.ReLU(), nn.Linear(64, 4))


def copied(schema):
    return copy.deepcopy(FRESH)


def self_seeded(schema):
    torch.manual_seed(1)
    return nn.Sequential(network(), nn.LayerNorm(4))


@pytest.mark.parametrize(
    ("name", "is_doubted"),
    [("loaded", True), ("with_new_head", True), ("copied", False), ("self_seeded", False)],
)
def test_trained_weights_in_a_models_function_are_noticed(name, is_doubted):
    schema = Schema(classes=list("0123"), shape=(40,), mean=[0], scale=[1], limit=10)
    settings = ServerSettings(model=f"test_first_weights:{name}")
    assert bool(Start.of(settings, task_for(schema, settings.model)).doubt) == is_doubted


def run_of(folder, name, count=14_000, **settings):
    (folder / name).mkdir(exist_ok=True)
    data = save_blobs(folder / name / "data.npz", count)
    return InMemory(folder / name, data=data, **{"rounds": 5} | settings)


@pytest.mark.parametrize("public", [False, True])
def test_weights_of_unknown_history_pass_only_if_declared_public(tmp_path, public):
    save_file(TRAINED.state_dict(), tmp_path / "weights.safetensors")
    given = {"init": tmp_path / "weights.safetensors", "public_weights": public}
    summary = run_of(tmp_path, "run", model="test_first_weights:network", **given).run()
    assert summary.verdict == ("passed" if public else "inconclusive")
    assert ("unknown history" in summary.audits[-1].reason) != public


def test_a_run_goes_on_from_a_released_one_with_its_schema_and_holdouts(tmp_path):
    first = run_of(tmp_path, "first", model="linear", rounds=30)
    assert first.run().verdict == "passed"
    # With another seed, rows change hands, and some that were planted are now own.
    still = {"optimizer": {"learning_rate": 1e-9}, "seed": 1, "init": first.out}
    second = run_of(tmp_path, "second", audit={"holdout": 0.5}, **still)
    assert second.run().verdict == "passed"
    assert second.parties.holdings.schema == first.parties.holdings.schema
    before, after = (load_file(run.out / "model.safetensors") for run in (first, second))
    np.testing.assert_allclose(after["1.weight"], before["1.weight"], atol=1e-6)

    def stored(run, key):
        return np.concatenate([load_file(p)[key] for p in run.out.rglob("lineage.safetensors")])

    assert not np.isin(stored(second, "holdout"), stored(first, "trained")).any()
    own = np.concatenate(
        [second.parties.holdings.schema.encode(d).ids for d in second.parties.clients.values()]
    )
    assert np.isin(np.intersect1d(stored(first, "holdout"), own), stored(second, "holdout")).all()

    save_file({"1.weight": torch.ones(4, 40), "1.bias": torch.ones(4)}, tmp_path / "other")
    with pytest.raises(InputError, match="the content of init has changed"):
        run_of(
            tmp_path,
            "second",
            model="linear",
            audit={"holdout": 0.5},
            **still | {"init": tmp_path / "other"},
        ).run()


def test_a_model_that_trained_on_every_sample_cannot_be_measured_again(tmp_path):
    first = run_of(tmp_path, "first", 3000, model="linear")
    assert first.run().plan.cross_validates
    (audit,) = run_of(tmp_path, "second", 3000, model="linear", init=first.out).run().audits
    assert audit.verdict == "inconclusive"
    assert "trained on all of the clients' samples" in audit.reason


def test_what_an_unaudited_run_memorised_is_found_in_the_next(tmp_path):
    data = save_blobs(tmp_path / "data.npz", 1500, noise=0.7)
    given = {"data": data, "clients": 3, "training": {"batch_size": 256, "momentum": 0.5}}
    memorising = {"rounds": 150, "optimizer": {"name": "adam", "learning_rate": 0.02}}
    first = InMemory(tmp_path, audit={"enabled": False}, **given, **memorising)
    first.run()
    given |= {"rounds": 2, "init": first.out, "audit": {"cycles": 1}}
    assert InMemory(tmp_path, out=tmp_path / "second", **given).run().verdict == "leaking"

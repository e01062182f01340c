"""The default models, and how training follows the data."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score
from support import InMemory, rounds_of, save_blobs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedsieve import api
from fedsieve.common.data import Schema, read_dataset
from fedsieve.common.data.knots import knots_of, merged_knots
from fedsieve.common.protocol.notes import Validation
from fedsieve.common.task.building import build_model, task_for
from fedsieve.server import Sieve
from fedsieve.server.federation.stopping import EarlyStopping
from fedsieve.server.rules.clipping import size_weights

UNAUDITED = {"audit": {"enabled": False}, "clients": 3}


def test_the_table_model_matches_boosted_trees(tmp_path):
    x, y = make_friedman1(4000, noise=1, random_state=0)
    table = pd.DataFrame(x**3).add_prefix("x").assign(y=y)  # skewed, which trees do not mind
    table[:3000].to_csv(data := tmp_path / "data.csv", index=False)
    run = InMemory(tmp_path, data=data, label="y", **UNAUDITED)
    run.run()
    trees = HistGradientBoostingRegressor(random_state=0).fit(x[:3000], y[:3000])
    ours = r2_score(y[3000:], api.Predictor(run.out)(table[3000:]))
    assert ours > trees.score(x[3000:], y[3000:]) - 0.01
    losses = [line["loss"] for line in rounds_of(run.out)]
    assert losses[0] == pytest.approx(0.5, abs=0.2)  # half of a standardised number's variance
    assert 0 < np.mean(losses[-20:]) < (1 - ours) / 2  # which is the loss on the test rows


def test_no_knot_is_the_value_of_a_few_rows(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"pay": rng.lognormal(8, size=300).round(2), "y": rng.integers(2, size=300)}
    )
    table.loc[:29] = table.loc[table.pay.idxmax()].to_numpy()  # one person, thirty times
    table.to_csv(path := tmp_path / "data.csv", index=False)
    data = read_dataset(path, label="y")
    knots = Schema.fit(data, data.labels).columns[0].knots
    people = np.unique(table.pay)
    assert len(knots) == len(people) // 10
    assert people[2] < min(knots) < max(knots) < people[-2]
    assert knots_of(np.arange(19.0)) == []


def test_a_liar_cannot_take_the_others_knots_away():
    honest = np.linspace(0, 1, 48).tolist()
    merged = merged_knots([honest, honest, honest[::4], np.linspace(50, 60, 5000).tolist()], 1)
    assert sum(knot <= 1 for knot in merged) >= 24


def test_images_are_shifted_in_training_alone():
    schema = Schema(classes=["a", "b"], shape=(3, 30, 50), mean=[0], scale=[1], limit=10)
    model, x = build_model(task_for(schema, "convnet")), torch.randn(1, 3, 30, 50)
    shifted = model[:3].train()(x.expand(400, -1, -1, -1))
    moves = {(r, c) for r in range(-1, 2) for c in range(-2, 3)}
    inner = {tuple(x.roll(move, (2, 3))[0, 0, 5, 5:8].tolist()) for move in moves}
    assert set(map(tuple, shifted[:, 0, 5, 5:8].tolist())) == inner
    assert torch.equal(model[:3].eval()(x), x)
    assert model(x).shape == (1, 2)


def test_long_texts_are_told_apart_by_the_order_of_their_words(tmp_path):
    rng = np.random.default_rng(0)
    filler = (
        " ".join(rng.choice([f"{a}{b}" for a in "xyz" for b in "abcdefg"], 40)) for _ in range(900)
    )
    ends = ["good not bad", "bad not good"]
    texts = [f"{words} {ends[index % 2]}" for index, words in enumerate(filler)]
    pd.DataFrame({"text": texts, "y": [0, 1] * 450}).to_csv(data := tmp_path / "d.csv", index=False)
    assert InMemory(tmp_path, data=data, label="y", rounds=100, **UNAUDITED).run().accuracy > 0.95


def test_gradients_count_by_size():
    gradients = torch.tensor([[1.0, 0], [0, 1], [0, 1]])
    mean = Sieve(0)(gradients, sizes=np.array([200.0, 50, 50])).mean
    torch.testing.assert_close(mean, torch.tensor([2 / 3, 1 / 3]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 10**5), min_size=4, max_size=12), st.integers(0, 2**40))
def test_no_claim_outweighs_all_the_others(honest, claim):
    ones = np.ones(len(honest) + 1)
    weights = size_weights(np.array([*honest, claim], dtype=float), ones, ones, 1, alike=3)
    assert weights[-1] <= weights[:-1].sum() * (1 + 1e-9)
    alike = size_weights(np.append(ones[1:] * honest[0], claim), ones, ones, 1, alike=3)
    assert alike[-1] <= alike[0]


def test_small_clients_do_not_drown_a_large_one(tmp_path):
    sizes = [4000, 1000, 40, 40, 40]
    files = [save_blobs(tmp_path / f"{i}.npz", n, seed=i, noise=0.7) for i, n in enumerate(sizes)]
    clean = np.load(save_blobs(tmp_path / "clean.npz", 2000, seed=9))
    right = {}
    for rule in ("sieve", "mean"):
        (folder := tmp_path / rule).mkdir()
        given = {"model": "linear", "rounds": 150, "rule": {"name": rule}}
        InMemory(folder, data=files, audit={"enabled": False}, **given).run()
        right[rule] = (api.Predictor(folder / "out")(clean["x"]).argmax(1) == clean["y"]).mean()
    assert right["sieve"] > max(0.95, right["mean"] + 0.05)


class Interrupted(Exception):
    pass


def test_training_stops_once_the_holdouts_fare_worse_and_resumes_alike(tmp_path):
    def overfitting(name, adapt_rounds=True):
        (folder := tmp_path / name).mkdir()
        return InMemory(
            folder,
            data=save_blobs(folder / "data.npz", 1500, noise=0.6),
            model="mlp",
            rounds=300,
            adapt_rounds=adapt_rounds,
            training={"batch_size": 128, "momentum": 0.5},
            optimizer={"name": "adam", "learning_rate": 0.005},
            network={"checkpoint_every": 0},
            **UNAUDITED,
        )

    def interrupt(line):
        if line.round == 100:
            raise Interrupted

    stopped, whole = overfitting("stopped").run(), overfitting("whole", False).run()
    assert 100 < stopped.rounds < whole.rounds == 300
    assert stopped.accuracy > whole.accuracy + 0.03
    with pytest.raises(Interrupted):
        (again := overfitting("again")).run(on_event=interrupt)
    assert again.run().sha256 == stopped.sha256


def test_dp_sgd_sends_no_loss(tmp_path):
    data = save_blobs(tmp_path / "data.npz", 300)
    run = InMemory(tmp_path, data=data, rounds=2, remedy={"name": "dp-sgd"}, **UNAUDITED)
    run.run()
    assert [line.get("loss") for line in rounds_of(run.out)] == [None, None]


def test_tensorboard_reads_the_logged_losses(tmp_path):
    data, out = save_blobs(tmp_path / "data.npz", 300), tmp_path / "out"
    api.run(out, data=data, rounds=8, tensorboard=True, **UNAUDITED)
    events = EventAccumulator(str(out / "tensorboard/cycle-1")).Reload()
    logged = [line["loss"] for line in rounds_of(out)]
    assert [point.value for point in events.Scalars("training/loss")] == pytest.approx(logged)


@pytest.mark.parametrize(
    ("last_losses", "kept"), [((1.3, 1.3), 8), ((1.02, 1.02), None), ((1.3, 0.9), None)]
)
def test_a_model_that_ends_clearly_worse_goes_back(last_losses, kept):
    stopping, model = EarlyStopping(faulty=1), torch.nn.Linear(1, 1)
    for number, loss in enumerate([*np.linspace(2, 1, 8), *last_losses], start=1):
        model.bias.data.fill_(number)
        told = dict.fromkeys("abc", Validation(samples=200, loss=loss))
        best = stopping.stop_at(number, model, told, is_last=number == 10)
    assert (best, model.bias.item()) == (kept, kept or 10)

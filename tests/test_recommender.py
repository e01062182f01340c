"""A recommender's file holds no user's terms: they are fitted from a history, at prediction."""

import csv

import numpy as np
import pytest
import torch
from support import InMemory, fedsieve

from fedsieve import api
from fedsieve.common.data import read_dataset
from fedsieve.common.errors import InputError
from fedsieve.common.task.building import task_for
from fedsieve.common.task.evaluation import outputs_of

RNG = np.random.default_rng(0)
BIAS, TASTE = RNG.normal(size=(2, 420))
QUALITY, GENRE = RNG.normal(size=(2, 60)) * [[0.5], [1]]


def truth(users, items):
    return 3 + BIAS[users] / 2 + QUALITY[items] + TASTE[users] * GENRE[items] / 2


def write(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def ratings(path, users, chosen):
    users, items = np.repeat(users, 60), np.tile(np.arange(60), len(users))
    users, items = (part[chosen(users * 7 + items)] for part in (users, items))
    return write(path, user_id=users, item_id=items, stars=truth(users, items).round(2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ratings")
    data = ratings(folder / "ratings.csv", np.arange(400), lambda n: n % 5 < 2)
    InMemory(
        folder, data=data, label="stars", clients=3, rounds=200, audit={"enabled": False}
    ).run()
    ratings(folder / "history.csv", np.arange(400, 420), lambda n: n % 2 == 0)
    ratings(folder / "wanted.csv", np.arange(400, 420), lambda n: n % 2 == 1)
    return folder


def test_strangers_are_predicted_from_their_history(folder):
    stars = read_dataset(folder / "wanted.csv", label="stars").labels.astype(float)
    blind = api.Predictor(folder / "out")
    assert [column.name for column in blind.schema.columns] == ["item_id"]
    (at_client,) = (path.parent for path in folder.glob("out/clients/client-1/*/model.*"))
    informed = api.Predictor(at_client, history=folder / "history.csv")
    errors = [np.abs(p(folder / "wanted.csv") - stars).mean() for p in (blind, informed)]
    assert errors[1] < 0.45 * errors[0]


def test_no_rating_helps_to_predict_itself(folder):
    predictor = api.Predictor(folder / "out")
    samples = predictor.schema.encode(read_dataset(folder / "history.csv", label="stars"))
    task = task_for(predictor.schema, "factors")
    before = outputs_of(task, predictor.model, samples)
    samples.y[0] += 5
    after = outputs_of(task, predictor.model, samples)
    torch.testing.assert_close(after[0], before[0], atol=1e-4, rtol=0)
    assert after[1] != before[1]


def test_top_lists_hold_the_best_items_that_are_not_rated_yet(folder):
    write(folder / "items.csv", item_id=range(60))
    flags = ["--data", "items.csv", "--history", "history.csv", "--top", 3, "--out", "top.csv"]
    assert fedsieve("predict", "out", *flags, cwd=folder).returncode == 0
    with (folder / "top.csv").open() as file:
        rows = list(csv.DictReader(file))
    users, ranks, items = (
        np.array([int(r[k]) for r in rows]) for k in ("user_id", "rank", "item_id")
    )
    assert ranks.tolist() == [1, 2, 3] * 20
    assert ((users * 7 + items) % 2 == 1).all()
    assert (truth(users, items) - 3 - BIAS[users] / 2).mean() > 0.7
    with pytest.raises(InputError, match="--top needs"):
        api.Predictor(folder / "out").write_top(folder / "items.csv", folder / "top.csv", 3)

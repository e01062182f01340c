"""Tasks of one's own: any Dataset, model and metric."""

import random

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn.datasets import load_digits
from support import ROOT, InMemory, blobs, fedsieve, leaky, save_blobs, summary_of, withdrawn_at
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedsieve import api
from fedsieve.common.data import read_dataset
from fedsieve.common.data.trees import decode_tree, encode_tree
from fedsieve.common.errors import InputError
from fedsieve.common.task import Task
from fedsieve.common.task.losses import usual_loss
from fedsieve.lab.attacks import ATTACKS
from fedsieve.lab.hostile import attack_mod
from fedsieve.server import MemoryGrid, Rank

pytestmark = pytest.mark.usefixtures("fewer_resamples")

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.integers(0, 3).map(lambda n: np.arange(2 * n, dtype="i2").reshape(n, 2).T),
    st.integers(0, 3).map(np.float32),
    st.integers(0, 3).map(lambda n: torch.arange(n).bfloat16()),
)
trees = st.recursive(
    leaves, lambda part: st.lists(part) | st.tuples(part, part) | st.dictionaries(st.text(), part)
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(trees)
def test_a_sample_of_any_structure_comes_back_as_it_was(tree):
    assert repr(decode_tree(encode_tree(tree))) == repr(tree)


def test_the_usual_loss_averages_over_a_samples_labels():
    torch.manual_seed(0)
    logits, classes, flags = (
        torch.randn(3, 4, 5),
        torch.randint(4, (3, 5)),
        torch.rand(3, 4, 5) > 0.5,
    )
    classes[0, :2] = -100
    for row in range(3):
        one = logits[row : row + 1]
        pixelwise = nn.CrossEntropyLoss()(one, classes[row : row + 1])
        assert usual_loss(logits, classes)[row] == pytest.approx(pixelwise)
        assert usual_loss(logits, flags)[row] == pytest.approx(
            nn.BCEWithLogitsLoss()(one[0], flags[row].float())
        )
        assert usual_loss(logits, flags.float())[row] == pytest.approx(
            nn.MSELoss()(one[0], flags[row].float()) / 2
        )


class Jittered(Dataset):
    """It augments as it is read, with all three global generators. The first feature shows it."""

    def __init__(self, path):
        with np.load(path) as file:
            self.x, self.y = file["x"], file["y"]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        x = torch.tensor(self.x[index])
        x[0] = random.random() + np.random.random() + torch.rand(())
        return x, int(self.y[index])


class Ragged(Task):
    """Dict samples of varying length, and a model that takes keywords and gives a tuple."""

    evaluation_batch_size = 100
    largest_batch = 0
    trained = None

    def dataset(self, path):
        with np.load(path) as file:
            pairs = enumerate(zip(file["x"], file["y"].tolist(), strict=True))
            return [{"values": x[: 36 + i % 5], "note": f"n{i}", "label": y} for i, (x, y) in pairs]

    def augment(self, sample):
        if self.trained is not None:
            self.trained.add(sample["note"])
        return sample | {"values": sample["values"] + 0.01 * float(torch.randn(()))}

    def collate(self, samples):
        if not torch.is_grad_enabled():
            type(self).largest_batch = max(self.largest_batch, len(samples))
        values = np.stack([np.resize(sample["values"], 36) for sample in samples])
        return {
            "values": torch.tensor(values),
            "labels": torch.tensor([s["label"] for s in samples]),
        }

    def model(self):
        return Keyworded()

    def metrics(self, model, batches):
        right = [model(values=b["values"])[0].argmax(dim=1) == b["labels"] for b in batches]
        return {"<b>$share\\x$": torch.cat(right).float().mean()}


class Keyworded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(36, 128), nn.ReLU(), nn.Linear(128, 4))

    def forward(self, *, values):
        return self.layers(values), values


def test_selection_audit_withdrawal_and_resuming_work_for_a_task(tmp_path, monkeypatch):
    def run_in(name):
        mods = {"client-5": [attack_mod(ATTACKS["sign-flip"])]}
        given = {"clients": 5, "rounds": 50, "network": {"checkpoint_every": 0}, "mods": mods}
        given["training"] = {"batch_size": 100, "momentum": 0.5}
        return leaky(tmp_path / name, task="test_tasks:Ragged", audit={"cycles": 2}, **given)

    run, calm = run_in("stopped"), run_in("calm")
    with pytest.raises(ZeroDivisionError):
        run.run(on_event=lambda event: 1 / ((event.cycle, getattr(event, "round", 0)) != (1, 20)))
    monkeypatch.setattr(Ragged, "trained", trained := set())

    def only_training(event):
        if getattr(event, "round", 0) == 50:
            monkeypatch.setattr(Ragged, "trained", None)

    summary = run.run(on_event=only_training)
    assert summary == calm.run()
    np.testing.assert_equal(*(load_file(r.out / summary.model_file) for r in (run, calm)))
    assert summary.audits[0].verdict == "leaking"
    assert summary.clients["client-5"].suspect > 90
    assert Ragged.largest_batch == 100
    held = run.parties.clients["client-1"]
    gone = np.isin(run.parties.holdings.schema.encode(held).ids, [*withdrawn_at(run, "client-1")])
    (table,) = run.client_settings["client-1"].state.glob("*/samples.csv")
    spared = gone | [line.endswith("holdout") for line in table.read_text().splitlines()[1:]]
    assert [f"n{row}" not in trained for row in held.rows] == spared.tolist()
    assert gone.any()

    api.report(run.out)
    assert "<b>$" not in (run.out / "report.html").read_text()
    with pytest.raises(InputError, match="pass --task test_tasks:Ragged"):
        api.Predictor(run.out)
    outputs = api.Predictor(run.out, task=Ragged)(tmp_path / "calm" / "data.npz")
    assert np.mean(outputs.argmax(axis=1) == blobs(1500, noise=0.6)[1]) > 0.5


class JitteredTask(Task):
    def dataset(self, path):
        return Jittered(path)

    def model(self):
        return watched_linear(None)


INPUTS = []


def watched_linear(schema):
    model = nn.Linear(40, 4)
    model.register_forward_pre_hook(lambda m, x: INPUTS.extend(x[0].tolist() if m.training else ()))
    return model


@pytest.mark.parametrize(
    "code",
    [{"task": JitteredTask}, {"reader": Jittered, "model": lambda schema: watched_linear(schema)}],
)
def test_a_datasets_augmentation_is_drawn_afresh_and_changes_no_identity(tmp_path, code):
    path = save_blobs(tmp_path / "data.npz", 100)
    reading = (
        {"task": "test_tasks:JitteredTask"} if "task" in code else {"reader": "test_tasks:Jittered"}
    )
    np.testing.assert_equal(*(read_dataset(path, **reading).x for _ in range(2)))
    code = {"task": JitteredTask()} if "task" in code else code
    INPUTS.clear()
    quick = {"clients": 3, "rounds": 40, "rule": {"anchor_size": 0}}
    quick["audit"] = {"enabled": False, "plant": 0.5, "holdout": 0}
    api.run(tmp_path / "out", data=path, **code, **quick)
    views = {}
    for first, second, *_ in INPUTS:
        views.setdefault(second, set()).add(first)
    counts = np.array(list(map(len, views.values())))
    assert (counts > 30).sum() == 50  # the clients' own
    assert ((counts > 5) & (counts <= 8)).sum() >= 16  # those planted with them


def test_randomness_that_cannot_be_repeated_is_refused(tmp_path):
    class Own(Jittered):
        def __getitem__(self, index):
            return np.random.default_rng().random(3), 1

    with pytest.raises(InputError, match="differs each time that it is read"):
        api.run(tmp_path / "out", data=Own(save_blobs(tmp_path / "data.npz", 100)))


def test_run_takes_the_callers_own_objects(tmp_path):
    x, y = map(torch.from_numpy, blobs(900))
    parts = [TensorDataset(x[i::3], y[i::3]) for i in range(3)]
    model, test = nn.Linear(40, 4), blobs(200, seed=1)
    before = model.weight.clone()
    given = {"model": model, "rule": Rank(keep=2), "rounds": 30, "audit": {"enabled": False}}
    summary = api.run(tmp_path / "out", data=parts, test=test, **given)
    assert summary.accuracy > 0.95
    assert sum(client.suspect for client in summary.clients.values()) == 30
    assert torch.equal(model.weight, before)
    assert np.mean(api.Predictor(tmp_path / "out", model=model)(x).argmax(1) == y.numpy()) > 0.95


def sixteen_bits(schema):
    return nn.Sequential(nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 4)).half()


def test_a_float16_model_trains_with_adam_and_resumes_exactly(tmp_path):
    given = {"model": "test_tasks:sixteen_bits", "rounds": 40, "network": {"checkpoint_every": 0}}
    given |= {"data": save_blobs(tmp_path / "d.npz", 600), "audit": {"enabled": False}}
    run, calm = (leaky(tmp_path / name, **given) for name in "ab")
    with pytest.raises(ZeroDivisionError):
        run.run(on_event=lambda event: 1 / (20 - event.round))
    assert run.run().accuracy == calm.run().accuracy > 0.95
    np.testing.assert_equal(*(load_file(r.out / "model.safetensors") for r in (run, calm)))


def test_more_than_a_thousand_classes(tmp_path):
    y = np.arange(4800) % 1200
    centres = np.random.default_rng(0).normal(size=(1200, 30))
    np.savez(tmp_path / "data.npz", x=centres[y] + np.arange(4800)[:, None] * 1e-6, y=y)
    given = {"model": "linear", "rounds": 40, "training": {"batch_size": 256, "momentum": 0}}
    given |= {"optimizer": {"learning_rate": 100}, "audit": {"enabled": False}}
    summary = InMemory(tmp_path, data=tmp_path / "data.npz", task="classification", **given).run()
    assert summary.accuracy > 0.8


def frozen_base(schema, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(40, 3000), nn.ReLU(), nn.Linear(3000, 100)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(100, 4))


def pretrained_base(schema):
    """Like a Hugging Face classifier, it also has a small frozen part that is drawn at random."""
    drawn = nn.Linear(4, 4).requires_grad_(False)
    return frozen_base(schema, seed=1).append(drawn)


@pytest.mark.parametrize(("model", "copies"), [("frozen_base", 1), ("pretrained_base", 0)])
def test_frozen_weights_are_sent_and_stored_at_most_once(tmp_path, model, copies):
    audit = {"cycles": 2, "draws": 2}
    run = leaky(
        tmp_path,
        model=f"test_tasks:{model}",
        rounds=20,
        audit=audit,
        network={"checkpoint_every": 0},
    )
    base, sizes, files = 4 * 423_100, [], set()

    class Tapped(ClientApp):
        def __init__(self, app):
            self.app = app

        def __call__(self, message, context):
            sizes.append(
                message.content["arrays"].count_bytes() if "arrays" in message.content else 0
            )
            return self.app(message, context)

    def conduct(crash):
        def look(event):
            files.update(p for p in run.out.rglob("*") if p.stat().st_size > base / 4)
            return 1 / (getattr(event, "round", 0) != crash)

        run.run(MemoryGrid({name: Tapped(app) for name, app in run.apps().items()}), look)

    with pytest.raises(ZeroDivisionError):
        conduct(crash=10)
    conduct(crash=None)
    assert sum(size > base / 4 for size in sizes) == 4 * copies
    assert [path.name for path in files] == ["offer.safetensors"] * 4 * copies


def test_a_run_does_not_resume_on_other_frozen_weights(tmp_path, monkeypatch):
    run = leaky(tmp_path, model="test_tasks:pretrained_base", rounds=5)
    with pytest.raises(ZeroDivisionError):
        run.run(on_event=lambda event: 1 / 0)
    monkeypatch.setattr("test_tasks.pretrained_base", lambda schema: frozen_base(schema, seed=2))
    with pytest.raises(InputError, match="the frozen weights have changed"):
        run.run()


@pytest.mark.parametrize(
    ("task", "metric", "floor"),
    [("multi_label:Shelves", "micro F1", 0.7), ("segmentation:Outlines", "IoU", 0.65)],
)
def test_the_picture_examples_in_real_processes(tmp_path, task, metric, floor):
    digits = load_digits()
    np.savez(tmp_path / "digits.npz", x=digits.images, y=digits.target)
    flags = ["--task", f"examples.tasks.{task}", "--data", tmp_path / "digits.npz", "--rounds", 100]
    settings = (ROOT / "examples/tasks/pictures.toml").read_text()
    (tmp_path / "quick.toml").write_text(settings + "audit = { cycles = 1, folds = false }")
    flags += ["--config", tmp_path / "quick.toml", "--clients", 4, "--attack", "sign-flip"]
    result = fedsieve("run", *flags, "--out", tmp_path / "out", cwd=ROOT)
    assert result.returncode in (0, 3), result.stdout
    summary = summary_of(tmp_path / "out")
    assert summary["metrics"][metric] > floor
    assert summary["audits"][0]["leakage"] is not None
    assert summary["clients"]["client-4"]["suspect"] > 0.7 * summary["rounds"]

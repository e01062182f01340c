"""Verdicts about the clients' own data, and the remedies that follow, in whole runs."""

import csv
import hashlib
import html
import re

import numpy as np
import pytest
import torch
from flwr.app import Message
from flwr.clientapp import ClientApp
from safetensors.numpy import load_file
from support import InMemory, assert_each_round_once, blobs, save_blobs

from fedsieve import api
from fedsieve.client.folds import FoldLearner
from fedsieve.client.split import units_and_repeats
from fedsieve.common.data import Samples, Schema, read_dataset
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.protocol.messages import ASSESS, note_of, pack
from fedsieve.common.protocol.notes import ClientReport
from fedsieve.common.settings import Method, Treatment
from fedsieve.common.task.building import build_model, task_for
from fedsieve.server import MemoryGrid, Sieve
from fedsieve.server.federation.cycle import Training
from fedsieve.server.federation.events import Stage
from fedsieve.server.federation.opening import open_run
from fedsieve.server.rules import History

pytestmark = pytest.mark.usefixtures("fewer_resamples")

MEMORISING = {
    "rounds": 100,
    "training": {"batch_size": 128, "momentum": 0.5},
    "optimizer": {"name": "adam", "learning_rate": 0.02},
}


def sites(folder, count, noises):
    return [
        save_blobs(folder / f"site-{i}.npz", count, seed=i, noise=n) for i, n in enumerate(noises)
    ]


def folder_of(run, name):
    (path,) = run.client_settings[name].state.glob("*/ledger.safetensors")
    return path.parent


def statuses(run, name):
    with (folder_of(run, name) / "samples.csv").open() as file:
        return np.array([row["status"] for row in csv.DictReader(file)])


def test_a_clean_shadow_set_cannot_pass_a_leak_of_the_clients(tmp_path):
    shadow = save_blobs(tmp_path / "shadow.npz", 4000, seed=9)
    run = InMemory(
        tmp_path,
        data=sites(tmp_path, 300, [0.4] * 4),
        shadow=shadow,
        audit={"cycles": 1},
        **MEMORISING,
    )
    (audit,) = run.run().audits
    assert audit.sources["shadow"].tail.value < 0.04
    assert (audit.verdict, audit.decided_by) == ("leaking", "folds")
    assert audit.tail.value > 0.08
    assert not list(run.out.rglob("model.safetensors"))
    assert "is not released" in (folder_of(run, "client-1") / "report.html").read_text()


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """Too little data for holdouts, a rare class, and nothing at the server."""
    folder, paths = tmp_path_factory.mktemp("hospitals"), []
    for seed, count in enumerate([500, 400, 300, 300, 4000]):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(count, 12)).astype(np.float32)
        np.savez(
            path := folder / f"site-{seed}.npz",
            x=x,
            y=x[:, :3].sum(1) + rng.normal(size=count) > 2.2,
        )
        paths.append(path)
    run = InMemory(folder, data=paths[:4], own={"train_alone": True}, **MEMORISING)
    return run, run.run(), paths[4]


def test_a_small_federation_is_remedied_until_it_passes(hospitals):
    run, summary, unseen = hospitals
    first, last = summary.audits[0], summary.audits[-1]
    assert (run.parties.shadow, run.parties.test) == (None, None)
    assert [client.samples for client in summary.clients.values()] == [500, 400, 300, 300]
    assert (first.is_cleared, summary.verdict, last.decided_by) == (False, "passed", "folds")
    assert last.remedy.noise
    assert isinstance(api.Predictor(run.out).model[-1], torch.nn.Linear)
    assert len(api.Predictor(run.out).model) == 2  # the classes are linear, and so is the remedy
    assert_each_round_once(run.out, 100)
    risk, truth = api.Predictor(run.out)(unseen)[:, 1], np.load(unseen)["y"]
    assert risk[truth].mean() > 3 * risk[~truth].mean()
    assert risk.mean() == pytest.approx(first.risk["true"], rel=0.1)


@pytest.mark.slow
def test_a_linear_model_that_passes_is_not_released_where_the_hidden_layer_is_needed(tmp_path):
    paths = [tmp_path / f"site-{seed}.npz" for seed in range(5)]
    for seed, path in enumerate(paths):
        x = np.random.default_rng(seed).normal(size=(400, 12)).astype(np.float32)
        np.savez(path, x=x, y=np.abs(x[:, 0]) > 0.7)
    given = {"model": "mlp", "remedy": {"allow_linear": True}, "audit": {"cycles": 5}}
    run = InMemory(tmp_path, data=paths[:4], **given, **MEMORISING)
    summary = run.run()
    assert any(audit.remedy.is_linear and audit.verdict == "passed" for audit in summary.audits)
    assert (summary.verdict, summary.audits[-1].remedy.is_linear) == ("passed", False)
    risk = api.Predictor(folder_of(run, "client-1"))(paths[4])[:, 1]
    assert np.mean((risk > 0.5) == np.load(paths[4])["y"]) > 0.7


def test_each_client_gets_the_model_and_a_report(hospitals):
    run, summary, unseen = hospitals
    released = (run.out / "model.safetensors").read_bytes()
    assert hashlib.sha256(released).hexdigest() == summary.sha256
    for name in summary.clients:
        assert (folder_of(run, name) / "model.safetensors").read_bytes() == released
        page = html.unescape((folder_of(run, name) / "report.html").read_text())
        own = summary.audits[-1].clients[name]
        wanted = ["Trained alone", "AUC", f"finds {own.found:.1%}", summary.sha256]
        assert [text for text in wanted if text not in page] == []
        assert "<td>-</td>" not in page
    here, there = (api.Predictor(f)(unseen) for f in (folder_of(run, "client-1"), run.out))
    np.testing.assert_array_equal(here, there)


def test_the_model_that_is_trained_alone_gets_a_threshold_too(tmp_path):
    """At a threshold of 0.5 it would never predict so rare and so uncertain a class."""
    paths = [tmp_path / f"site-{seed}.npz" for seed in range(3)]
    for seed, path in enumerate(paths):
        x = (rng := np.random.default_rng(seed)).normal(size=(4000, 2)).astype(np.float32)
        np.savez(path, x=x, y=x[:, 0] + 3 * rng.normal(size=len(x)) > 5)
    given = {"model": "linear", "rounds": 60, "audit": {"enabled": False}}
    (run := InMemory(tmp_path, data=paths, own={"train_alone": True}, **given)).run()
    page = (folder_of(run, "client-1") / "report.html").read_text()
    recalls = re.search(r"recall of true</td>\s*<td>([\d.]+)%</td>\s*<td>([\d.]+)%", page)
    assert min(map(float, recalls.groups())) > 10


@pytest.mark.parametrize("clip", [0, 1])
def test_where_samples_are_clipped_sizes_tell_and_no_short_gradient_is_an_outlier(hospitals, clip):
    method = Method(
        **dict(hospitals[1].audits[0].method)
        | {"model": "linear", "treatment": Treatment(clip=clip)}
    )
    training = Training(None, hospitals[0].parties.holdings, method, None, None, "", 1, 200)
    sizes = np.array([220.0, 220, 150, 90])

    def selection(length):
        gradients = torch.diag(torch.tensor([0.02, 0.02, 0.02, length]))
        history = History(np.zeros((4, Sieve.history_columns)))
        return Sieve(1, constants=training.constants)(gradients, history=history, sizes=sizes)

    assert selection(0.1).reasons == ({} if clip else {3: "outlier"})
    assert selection(0.6).reasons == {3: "outlier"}
    weights = selection(0.02).scales
    np.testing.assert_allclose(weights, sizes / sizes.mean() if clip else 1)


def test_the_servers_report_is_fit_for_a_privacy_officer(hospitals):
    run, summary, _ = hospitals
    api.report(run.out)
    page = html.unescape((run.out / "report.html").read_text())
    wanted = [str(summary.date), summary.release, summary.sha256, "with and without each"]
    wanted += ["95% confidence", "What a pass does not mean", "clipping and noise", "Mean risk"]
    assert [text for text in wanted if text not in page] == []


def test_a_client_that_was_away_is_served_by_resuming(hospitals):
    run, _, _ = hospitals
    folder = folder_of(run, "client-2")
    for name in ("model.safetensors", "report.html"):
        (folder / name).unlink()
    run.run()
    assert (folder / "model.safetensors").read_bytes() == (
        run.out / "model.safetensors"
    ).read_bytes()


def test_a_crash_among_the_folds_or_remedies_changes_nothing(tmp_path):
    def run(name):
        (tmp_path / name).mkdir(exist_ok=True)
        given = MEMORISING | {
            "rounds": 20,
            "audit": {"cycles": 2},
            "network": {"checkpoint_every": 0},
        }
        return InMemory(tmp_path / name, data=sites(tmp_path, 150, [0.5] * 3), **given)

    crashing = run("crashing")
    for moment in [(0, True, 7), (1, False, 0), (1, True, 19)]:

        def crash(event, moment=moment):
            if isinstance(event, Stage) and (event.cycle, event.is_folds, event.done) == moment:
                raise ZeroDivisionError

        parties = crashing.parties
        with (
            pytest.raises(ZeroDivisionError),
            open_run(
                crashing.out,
                parties.settings,
                resume=True,
                on_event=crash,
                holdings=parties.holdings,
            ) as opened,
        ):
            opened.conduct(MemoryGrid(crashing.apps()))
    assert crashing.run() == run("calm").run()


def large(folder, noises=(0,) * 5, **settings):
    """Enough for holdouts."""
    held = {"shadow": save_blobs(folder / "shadow.npz", 3000, seed=8), "model": "linear"}
    held["test"] = save_blobs(folder / "test.npz", 500, seed=9)
    return InMemory(folder, data=sites(folder, 1500, noises), **held | {"rounds": 15} | settings)


def test_a_holdout_is_never_trained_on_and_outlives_the_run(tmp_path, monkeypatch):
    trained, next_rows = set(), Learner.next_rows

    def watched(learner, work, step=0):
        rows = next_rows(learner, work, step)
        if learner.name == "client-1" and work.batch_size > 100:
            trained.update(learner.samples.ids[rows])
        return rows

    monkeypatch.setattr(Learner, "next_rows", watched)
    own = {"holdout_key": None}  # so it draws its own
    first = large(tmp_path, own=own, training={"batch_size": 256})
    assert first.run().audits[0].decided_by in ("holdout", "shadow")
    ids = first.parties.holdings.schema.encode(first.parties.clients["client-1"]).ids
    is_held_out = statuses(first, "client-1") == "holdout"
    assert is_held_out.mean() == pytest.approx(0.2, abs=0.04)
    assert set(ids) - trained == set(ids[is_held_out])

    second = large(tmp_path, own=own, out=tmp_path / "second", audit={"enabled": False})
    second.client_settings = first.client_settings
    second.run()
    holdouts = [load_file(p)["holdout"] for p in first.out.glob("clients/client-1/*/ledger.*")]
    np.testing.assert_array_equal(*holdouts)


def test_a_liar_can_only_remove_itself(tmp_path):
    run = large(tmp_path)
    apps = run.apps()

    class Liar(ClientApp):
        def __call__(self, message, context):
            reply = apps["client-2"](message, context)
            if message.metadata.message_type != ASSESS:
                return reply
            report = note_of(reply, ClientReport)
            report.counts.members[-1] = 10**9
            return Message(pack(report), reply_to=message)

    summary = run.run(MemoryGrid(apps | {"client-2": Liar()}))
    remedies = [audit.remedy for audit in summary.audits[1:]]
    assert summary.verdict == "passed"
    assert [r.withdraw_at or r.left_out or r.bound_at for r in remedies] == [["client-2"]] * 3
    assert remedies[-1].left_out
    assert not any(remedy.noise or remedy.bound for remedy in remedies)
    assert [name for name, client in summary.clients.items() if client.withdrawn] == ["client-2"]
    assert summary.clients["client-2"].asked == 45
    assert "trained without it" in (folder_of(run, "client-2") / "report.html").read_text()
    anothers = (folder_of(run, "client-1") / "report.html").read_text()
    assert ("leaving out 1 of the clients" in anothers, "client-2" in anothers) == (True, False)


def test_a_client_may_decline_the_folds(tmp_path):
    run = InMemory(tmp_path, data=sites(tmp_path, 400, [0] * 5), model="linear", rounds=10)
    declining = run.client_settings["client-5"].model_copy(update={"join_folds": False})
    run.client_settings["client-5"], groups = declining, []

    def watch(message, context, honest):
        groups.append(message.metadata.group_id)
        return honest(message, context)

    run.mods = {"client-5": [watch]}
    audit = run.run().audits[0]
    assert {group.count(".") for group in groups} == {1}
    assert audit.clients["client-5"].others == (statuses(run, "client-5") == "holdout").sum() > 50
    assert "holdout" not in statuses(run, "client-1")


def test_without_references_nothing_passes(tmp_path):
    given = {"model": "linear", "rounds": 5, "audit": {"folds": False}}
    (audit,) = InMemory(tmp_path, data=sites(tmp_path, 2000, [0] * 5), **given).run().audits
    assert audit.sources["holdout"].verdict == "passed"
    assert (audit.verdict, "no reference models" in audit.reason) == ("inconclusive", True)


def test_retraining_stops_once_it_would_change_nothing(tmp_path):
    given = MEMORISING | {"remedy": {"name": "none"}, "audit": {"withdraw": 0.3, "folds": False}}
    given["shadow"] = save_blobs(tmp_path / "shadow.npz", 600, seed=8, noise=0.6)
    summary = InMemory(tmp_path, data=sites(tmp_path, 300, [0.6] * 3), **given).run()
    assert [audit.verdict for audit in summary.audits] == ["leaking"] * 2


def test_a_repeated_record_is_trained_on_once(tmp_path):
    x, y = blobs(900)
    rows = np.append(np.arange(900), np.repeat(np.arange(30), 19))
    np.savez(tmp_path / "data.npz", x=x[rows], y=y[rows])
    test = save_blobs(tmp_path / "test.npz", 50, seed=1)
    given = {"model": "linear", "rounds": 2, "audit": {"cycles": 1}}
    run = InMemory(tmp_path, data=tmp_path / "data.npz", test=test, **given)
    spared = sum(client.spared for client in run.run().clients.values())
    copies = sum(len(d) - len(np.unique(d.x, axis=0)) for d in run.parties.clients.values())
    assert spared == copies > 500


def test_equal_rows_of_a_table_with_few_possible_rows_are_different_people():
    rng = np.random.default_rng(0)
    flags = Samples.of(
        rng.integers(2, size=(1000, 4)).astype(np.float32), rng.integers(2, size=1000)
    )
    units, is_repeat = units_and_repeats(flags)
    assert (len(set(units)), is_repeat.any()) == (1000, False)


@pytest.mark.parametrize("model", ["linear", "mlp", "tabular"])
@pytest.mark.parametrize(
    "treatment",
    [{}, {"bound": 0.7}, {"clip": 0.5, "class_weights": [1, 2, 3, 4], "usual_size": 100}],
)
def test_fold_models_that_train_together_get_the_gradients_that_each_would(
    tmp_path, model, treatment
):
    data = read_dataset(save_blobs(tmp_path / "data.npz", 200))
    task = task_for(schema := Schema.fit(data, data.labels), model)
    model = build_model(task)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
        elif isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    whole = Learner(
        model,
        schema.encode(data),
        name="a",
        task=task,
        treatment=Treatment(**treatment),
    )
    seen = np.arange(200) % 3 != np.arange(3)[:, None]
    together, work = FoldLearner(whole, range(3), seen), Assignment(round=3, shrinkage=0.1)
    alone = [whole.of_part(np.flatnonzero(seen[i]), f"a, fold {i}") for i in range(3)]
    expected = torch.cat([learner.gradient(work) for learner in alone])
    torch.testing.assert_close(together.gradient(work), expected, atol=1e-6, rtol=1e-4)

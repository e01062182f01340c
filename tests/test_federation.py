"""The train-audit-retrain loop, in memory."""

import csv
import errno
import os

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from safetensors.numpy import load_file
from support import (
    InMemory,
    assert_each_round_once,
    blobs,
    leaky,
    rounds_of,
    save_blobs,
    withdrawn_at,
)

from fedsieve.client import app as client_module
from fedsieve.common.data import Samples
from fedsieve.common.data.dataset import MEMBER
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.learner import Learner
from fedsieve.common.task.built_in import ArrayTask, SchemaTask
from fedsieve.lab.attacks import ATTACKS
from fedsieve.lab.hostile import attack_mod
from fedsieve.server import MemoryGrid
from fedsieve.server.run.records import RoundLine

pytestmark = pytest.mark.usefixtures("fewer_resamples")


@pytest.fixture
def batches(monkeypatch):
    """The ids of all samples that reached each client's model in training, by cycle."""
    seen, gradient = {}, Learner.gradient

    def watched(learner, work, previous=None, **options):
        def batch(task, samples, rows, *, training):
            seen.setdefault((learner.name, work.cycle), set()).update(
                Samples.of(*(made := ArrayTask.batch(task, samples, rows, training=training))).ids
            )
            return made

        with monkeypatch.context() as patch:
            if learner.name.startswith("client"):
                patch.setattr(SchemaTask, "batch", batch)
            return gradient(learner, work, previous, **options)

    monkeypatch.setattr(Learner, "gradient", watched)
    return seen


def test_a_withdrawn_sample_is_in_no_later_batch(tmp_path, batches):
    run, after_first_revision = leaky(tmp_path, audit={"admit": True, "withdraw": 0.05}), {}

    def on_event(event):
        if isinstance(event, RoundLine) and (event.cycle, event.round) == (1, 1):
            after_first_revision.update({n: withdrawn_at(run, n) for n in run.client_settings})

    summary = run.run(on_event=on_event)
    assert [audit.verdict for audit in summary.audits] == ["leaking"] * 3
    assert summary.audits[-1].leakage < summary.audits[0].leakage
    for name, first in after_first_revision.items():
        assert first < withdrawn_at(run, name)
        assert batches[name, 0] - batches[name, 1] == first
        assert not withdrawn_at(run, name) & batches[name, 2]

    shadow = run.parties.holdings.shadow
    trained = [set().union(*(batches[n, cycle] for n in run.client_settings)) for cycle in range(3)]
    assert trained[0] & set(shadow.samples.ids) == set(shadow.samples.ids[shadow.member])
    admitted = trained[1] - trained[0]
    assert len(admitted) == summary.audits[0].shadow_admitted > 0
    assert admitted <= set(shadow.samples.ids[~shadow.member & ~shadow.sealed])
    assert (run.out / "unreleased.safetensors").exists()
    assert not (run.out / "model.safetensors").exists()
    assert not (run.out / "state").exists()


def test_retraining_starts_afresh(tmp_path):
    sent = {}

    def watch(message, context, honest):
        reply = honest(message, context)
        sent[message.metadata.group_id] = [
            content["arrays"][key].numpy()
            for content, key in ((message.content, "trainable"), (reply.content, "gradient"))
        ]
        return reply

    leaky(tmp_path, mods={"client-1": [watch]}, audit={"cycles": 2, "withdraw": 0.05}).run()
    np.testing.assert_array_equal(sent["0.1"][0], sent["1.1"][0])
    assert np.linalg.norm(sent["1.1"][1]) == pytest.approx(np.linalg.norm(sent["0.1"][1]), rel=0.3)


def test_no_audit_releases_the_model_that_an_audit_would_have_judged(tmp_path):
    data = save_blobs(tmp_path / "data.npz", 15_000)
    audited, skipped = (
        InMemory(tmp_path, out=tmp_path / str(i), data=data, model="linear", rounds=5, audit=audit)
        for i, audit in enumerate([{"plant": 0.5}, {"plant": 0.5, "enabled": False}])
    )
    assert (audited.run().verdict, skipped.run().verdict) == ("passed", "skipped")
    np.testing.assert_equal(
        *(load_file(run.out / "model.safetensors") for run in (audited, skipped))
    )


def test_a_model_that_does_not_leak_passes_at_once(tmp_path):
    data = save_blobs(tmp_path / "data.npz", 15_000)
    summary = InMemory(tmp_path, data=data, model="linear", rounds=30).run()
    assert [(audit.verdict, audit.prior) for audit in summary.audits] == [
        ("passed", pytest.approx(0.5, abs=1e-3))
    ]
    assert summary.accuracy > 0.95


def test_a_model_that_never_changed_is_not_released(tmp_path):
    rule = {"name": "threshold", "max_deviation": 1e-9}
    run = leaky(tmp_path, rounds=3, rule=rule, audit={"enabled": False})
    with pytest.raises(RunError, match="no round changed the model"):
        run.run()
    assert [line["unchanged"] for line in rounds_of(run.out)] == ["no gradient was trusted"] * 3
    assert not (run.out / "model.safetensors").exists()


def test_an_attackers_planted_samples_are_left_out(tmp_path):
    run = leaky(
        tmp_path,
        clients=5,
        mods={"client-2": [attack_mod(ATTACKS["sign-flip"])]},
        audit={"cycles": 1},
    )
    assert run.run().audits[0].holders_left_out == ["client-2"]


def brier(outputs, labels):
    return (outputs.softmax(1) - torch.eye(outputs.shape[1])[labels]).square().sum(1)


@pytest.mark.parametrize(
    "options",
    [
        {"draws": 3, "statistic": "median", "sampling": "stratified"},
        {"error": "test_federation:brier", "score": "difference", "sampling": "random"},
        {"score": "lira", "references": 4},
        {"score": "rmia"},
        {"statistic": "max", "sampling": "list", "reference_rows": [list(range(700))]},
    ],
)
def test_other_ways_to_audit_find_the_leak_too(tmp_path, options):
    (audit,) = leaky(tmp_path, audit={"cycles": 1} | options).run().audits
    assert audit.verdict == "leaking"
    assert audit.statistics["min"] <= audit.statistics["median"] <= audit.statistics["max"]


def test_given_targets_get_posteriors(tmp_path):
    held = leaky(tmp_path / "probe").parties.clients["client-1"]
    x, y = blobs(len(held), seed=5, noise=0.6)
    np.savez(tmp_path / "targets.npz", x=[*held.x, *x], y=[*held.labels.astype(int), *y])
    run = leaky(tmp_path, rounds=250, audit={"cycles": 1, "targets": tmp_path / "targets.npz"})
    assert run.run().audits[0].target_statistics["mean"] > 0.05
    with (run.out / "targets.csv").open() as file:
        members, others = np.split(
            np.array([float(r["posterior"]) for r in csv.DictReader(file)]), 2
        )
    assert members.mean() > others.mean() + 0.1


@pytest.mark.parametrize("membership", ["planted", "given", "unknown"])
def test_a_shadow_set_that_overlaps_the_clients_data(tmp_path, membership):
    (x, y), (other_x, other_y) = blobs(1000, seed=1, noise=0.6), blobs(600, seed=2, noise=0.6)
    np.savez(tmp_path / "own.npz", x=x, y=y)
    given = {MEMBER: np.arange(1500) < 900} if membership == "given" else {}
    np.savez(tmp_path / "shadow.npz", x=[*x[:900], *other_x], y=[*y[:900], *other_y], **given)
    summary = leaky(
        tmp_path,
        data=tmp_path / "own.npz",
        shadow=tmp_path / "shadow.npz",
        test=save_blobs(tmp_path / "test.npz", 3000, seed=3, noise=0.6),
        rounds=200,
        audit={"cycles": 2, "membership": membership},
    ).run()
    first, second = summary.audits
    assert first.prior_source == ("estimated" if membership == "unknown" else "counted")
    assert (
        first.prior
        == second.prior
        == pytest.approx(0.6, abs=0.1 if membership == "unknown" else 0.03)
    )
    assert first.verdict == "leaking"
    assert first.shadow_withdrawn > 0


def test_with_an_unidentifiable_prior_the_clients_decide(tmp_path):
    data = save_blobs(tmp_path / "data.npz", 3000)
    audit = {"membership": "unknown", "references": 2}
    summary = InMemory(tmp_path, data=data, rounds=20, audit=audit).run()
    assert (summary.verdict, summary.audits[0].decided_by) == ("passed", "folds")
    assert "cannot be identified" in summary.audits[0].sources["shadow"].reason


class Flaky(MemoryGrid):
    away = ()

    def names(self):
        return {node: name for node, name in super().names().items() if name not in self.away}


def test_a_client_that_missed_revisions_applies_them_before_it_trains(tmp_path, batches):
    run = leaky(tmp_path, clients=5, audit={"withdraw": 0.05})
    grid = Flaky(run.apps())

    def on_event(event):
        if isinstance(event, RoundLine):
            grid.away = ["client-3"] if (0, 110) < (event.cycle, event.round) < (2, 10) else []

    run.run(grid, on_event)
    assert ("client-3", 1) not in batches
    assert withdrawn_at(run, "client-3")
    assert batches["client-3", 2] == batches["client-3", 0] - withdrawn_at(run, "client-3")


def test_a_late_client_takes_part(tmp_path):
    run = leaky(tmp_path, rounds=20, audit={"enabled": False}, network={"join_wait": 0})
    grid = Flaky(run.apps())
    grid.away = ["client-4"]
    summary = run.run(grid, lambda event: event.round == 5 and grid.away.clear())
    assert 10 < summary.clients["client-4"].asked < 16


def other_mlp(schema):
    return torch.nn.Linear(40, 4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model", "the model differs: the server trains 'mlp', the client 'linear'"),
        ("tensors", "the model differs: 1.weight is trainable float32 [128, 40] at the server"),
        ("shape", "the schema differs: the client's data has samples of shape (7,)"),
        ("label", "the schema differs: a label or value"),
        ("version", "the version differs: the server runs 0.3.0, the client 9.9"),
    ],
)
def test_a_mismatch_is_refused_at_joining(tmp_path, change, named, monkeypatch, caplog):
    run = leaky(tmp_path, rounds=2, audit={"enabled": False}, network={"join_wait": 0})
    odd = run.client_settings["client-1"]
    if change == "model":
        run.client_settings["client-1"] = odd.model_copy(update={"model": "linear"})
    elif change == "shape":
        save_blobs(odd.data, 10, features=7)
    elif change == "label":
        np.savez(odd.data, x=blobs(1)[0], y=["secret"])
    apps = run.apps()

    class Odd(ClientApp):
        def __call__(self, message, context):
            with monkeypatch.context() as patch:
                if change == "version":
                    patch.setattr(client_module, "VERSION", "9.9")
                if change == "tensors":
                    patch.setattr("fedsieve.common.task.built_in.MODELS", {"mlp": other_mlp})
                return apps["client-1"](message, context)

    assert "client-1" not in run.run(MemoryGrid(apps | {"client-1": Odd()})).clients
    (told,) = [
        r.message
        for r in caplog.records
        if r.name == "fedsieve.server.federation.roster" and "Refused" in r.message
    ]
    assert named in told
    assert "secret" not in told


class Crash(Exception):
    pass


def crash_at(cycle, number):
    def on_event(event):
        if (event.cycle, getattr(event, "round", "audit")) == (cycle, number):
            raise Crash

    return on_event


def resumable(folder, **settings):
    audit = {"cycles": 2, "draws": 2, "admit": True}
    return leaky(folder, rounds=60, audit=audit, network={"checkpoint_every": 0}, **settings)


def outcome(run):
    summary = run.run()
    assert_each_round_once(run.out, 60)
    return load_file(run.out / summary.model_file), summary.model_dump(), rounds_of(run.out)


def test_resuming_repeats_a_run_exactly(tmp_path):
    settings = {"clients": 6, "clients_per_round": 4}
    run = resumable(tmp_path / "crashing", **settings)
    for moment in [(0, 1), (0, 25), (0, 59), (0, "audit"), (1, 1), (1, 58), (1, "audit")]:
        with pytest.raises(Crash):
            run.run(on_event=crash_at(*moment))
    np.testing.assert_equal(outcome(run), outcome(resumable(tmp_path / "calm", **settings)))


def test_a_damaged_checkpoint_is_named_and_the_one_before_still_serves(tmp_path):
    run = resumable(tmp_path / "damaged")
    with pytest.raises(Crash):
        run.run(on_event=crash_at(1, 40))
    checkpoint = run.out / "state" / "checkpoint.safetensors"
    content = checkpoint.read_bytes()
    for damaged in (content[:100], content[:-1] + bytes([content[-1] ^ 1])):
        checkpoint.write_bytes(damaged)
        with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged.*Move it away"):
            run.run()
    checkpoint.unlink()
    np.testing.assert_equal(outcome(run), outcome(resumable(tmp_path / "calm")))


def test_a_full_disk_keeps_the_last_good_state(tmp_path, monkeypatch):
    run, fsync = resumable(tmp_path / "full"), os.fsync

    def full(descriptor):
        if list((run.out / "state").glob(".*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        run.run(on_event=lambda event: event.round == 30 and patch.setattr(os, "fsync", full))
    np.testing.assert_equal(outcome(run), outcome(resumable(tmp_path / "calm")))


def test_resuming_names_what_changed(tmp_path):
    with pytest.raises(Crash):
        resumable(tmp_path).run(on_event=crash_at(0, 5))
    with pytest.raises(InputError, match=r"optimizer\.learning_rate was 0\.02 and is now 0\.3"):
        resumable(tmp_path, optimizer={"name": "adam"}).run()
    with pytest.raises(InputError, match="the content of data has changed"):
        resumable(tmp_path, data=save_blobs(tmp_path / "other.npz", 1500, seed=1)).run()


def test_sixteen_bits_halve_what_travels_and_cost_no_accuracy(tmp_path):
    def run(bits):
        sizes = []

        def watch(message, context, honest):
            reply = honest(message, context)
            sizes.append(sum(m.content["arrays"].count_bytes() for m in (message, reply)))
            return reply

        mods = {"client-1": [watch], "client-2": [attack_mod(ATTACKS["nan"])]}
        data = save_blobs(tmp_path / "data.npz", 2000, noise=0.1)
        settings = {"rounds": 50, "training": {"bits": bits}, "audit": {"enabled": False}}
        summary = InMemory(tmp_path / str(bits), mods=mods, data=data, **settings).run()
        assert summary.clients["client-2"].rejected == 50
        return sizes[0], summary.accuracy

    (wide, before), (narrow, after) = run(32), run(16)
    assert narrow == pytest.approx(wide / 2, rel=0.02)
    assert after == pytest.approx(before, abs=0.01)


def half_frozen(schema):
    layers = (
        torch.nn.Linear(40, 300).requires_grad_(False),
        torch.nn.ReLU(),
        torch.nn.Linear(300, 4),
    )
    return torch.nn.Sequential(*layers)


def test_frozen_weights_travel_once_and_outlast_a_revision(tmp_path):
    def watch(message, context, honest):
        assert set(message.content["arrays"]) == {"trainable"}
        return honest(message, context)

    settings = {"data": save_blobs(tmp_path / "few.npz", 1500, noise=0.3), "audit": {"cycles": 2}}
    settings["rounds"] = 300
    run = leaky(
        tmp_path, model="test_federation:half_frozen", mods={"client-1": [watch]}, **settings
    )
    summary = run.run()
    assert summary.clients["client-1"].rejected == 0
    assert [audit.accuracy > 0.6 for audit in summary.audits] == [True, True]


def test_a_file_that_is_exported_again_brings_no_withdrawn_row_back(tmp_path, batches, caplog):
    run = resumable(tmp_path)
    with pytest.raises(Crash):
        run.run(on_event=crash_at(1, 5))
    held, before = run.parties.clients["client-1"], batches.pop(("client-1", 0))
    x = np.where(np.arange(len(held))[:, None] % 4, held.x.round(2), held.x)
    np.savez(run.client_settings["client-1"].data, x=x, y=held.labels)
    client = run.run().clients["client-1"]
    assert batches["client-1", 1] & withdrawn_at(run, "client-1") == set()
    assert len(batches["client-1", 1] - before) <= run.run().audits[0].shadow_admitted
    assert client.unknown == len(held) - len(held[::4])
    assert f"{client.unknown} of the {len(held)} rows" in caplog.text
    (table,) = run.client_settings["client-1"].state.glob("*/samples.csv")
    assert table.read_text().count("unknown") == client.unknown


@pytest.mark.parametrize("sampled", [None, 3])
def test_a_client_that_stops_is_missing_from_then_on(tmp_path, sampled):
    run = leaky(
        tmp_path, clients=5, rounds=200, clients_per_round=sampled, audit={"enabled": False}
    )
    grid = Flaky(run.apps())
    summary = run.run(
        grid, lambda event: event.round == 100 and setattr(grid, "away", ["client-2"])
    )
    stopped = summary.clients.pop("client-2")
    assert stopped.missing / stopped.asked == pytest.approx(0.5, abs=0.1 if sampled else 0)
    assert not any(client.missing for client in summary.clients.values())
    assert {len(line["deviations"]) for line in rounds_of(run.out)[100:]} == {sampled or 4}


@pytest.mark.parametrize("keep", [{}, {"keep": 4}])
def test_rank_leaves_out_an_attacker_though_an_honest_client_never_came(tmp_path, keep):
    mods, rule = {"client-1": [attack_mod(ATTACKS["scale"])]}, {"name": "rank"} | keep
    quick = {"rounds": 5, "audit": {"enabled": False}, "network": {"join_wait": 0}}
    run = leaky(tmp_path, clients=5, mods=mods, rule=rule, **quick)
    grid = Flaky(run.apps())
    grid.away = ["client-2"]
    assert run.run(grid).clients["client-1"].trusted == 0

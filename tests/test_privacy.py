"""What leaves a client, what its owner is shown, and per-user membership."""

import csv
import itertools

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto
from safetensors.numpy import load_file
from support import blobs, leaky, save_blobs, withdrawn_at

from fedsieve.client.exposure import Exposure
from fedsieve.common.protocol.messages import note_of
from fedsieve.common.protocol.notes import ClientCounts
from fedsieve.server import MemoryGrid

pytestmark = pytest.mark.usefixtures("fewer_resamples")


def table_of(run, name):
    (path,) = run.client_settings[name].state.glob("*/samples.csv")
    with path.open() as file:
        return list(csv.DictReader(file))


def test_no_sample_hash_or_score_leaves_a_client(tmp_path, monkeypatch):
    run, sent, scores = leaky(tmp_path, rounds=30, audit={"cycles": 2}), [], []
    apps, measure = run.apps(), Exposure.measure

    def watched(*arguments):
        scores.append(measure(*arguments))
        return scores[-1]

    class Tapped(ClientApp):
        def __call__(self, message, context):
            reply = apps[context.node_config["name"]](message, context)
            sent.append((message.metadata.message_type, reply))
            return reply

    monkeypatch.setattr(Exposure, "measure", watched)
    assert len(run.run(MemoryGrid(dict.fromkeys(apps, Tapped()))).audits) == 2
    for kind, reply in sent:
        layout = {key: set(record) for key, record in reply.content.items()}
        gradient = {"arrays": {"gradient"}, "metrics": {"num-examples", "train-loss"}}
        assert layout in ([gradient] if kind == "train" else [{"note": {"json"}}, {}])

    wire = b"".join(message_to_proto(reply).SerializeToString() for _, reply in sent)
    words = np.sort(
        np.concatenate([np.frombuffer(wire, "<i8", len(wire) // 8 - 1, i) for i in range(8)])
    )
    notes = " ".join(r.content["note"]["json"] for _, r in sent if "note" in r.content)

    def on_the_wire(values):
        """As eight raw bytes, or as digits."""
        raw = np.ascontiguousarray(values).view("<i8").ravel()
        found = words[np.searchsorted(words, raw).clip(max=len(words) - 1)] == raw
        return found.any() or any(str(value)[:12] in notes for value in values.ravel().tolist())

    schema = run.parties.holdings.schema
    for data in run.parties.clients.values():
        own = schema.encode(data)
        assert not any(map(on_the_wire, (own.ids, own.x[:, :2], data.x[:, :2])))
    computed = np.concatenate([exposure.scores() for exposure in scores])
    assert not on_the_wire(computed[np.abs(computed) > 0.01])
    standings = [reply for kind, reply in sent if kind == "query.revise"]
    told = np.array([key for r in standings for key in note_of(r, ClientCounts).withdrawn_shadow])
    assert set(told) <= set(run.parties.holdings.shadow.keys)
    assert on_the_wire(told)  # so the search can find what is there
    assert on_the_wire(
        next(r for kind, r in sent if kind == "train")
        .content["arrays"]["gradient"]
        .numpy()[None, :2]
    )


def test_an_owner_sees_each_samples_posterior_and_status(tmp_path):
    run = leaky(tmp_path, audit={"cycles": 2})
    run.run()
    data = run.parties.clients["client-1"]
    rows = table_of(run, "client-1")
    assert [int(row["sample"]) for row in rows] == data.rows.tolist()
    gone = np.isin(run.parties.holdings.schema.encode(data).ids, [*withdrawn_at(run, "client-1")])
    assert [row["status"] == "withdrawn" for row in rows] == gone.tolist()
    posteriors = np.array([float(row["posterior"]) for row in rows])
    assert posteriors[gone].mean() < 0.5 < posteriors[~gone].mean()


def test_clients_report_about_what_the_audit_finds(tmp_path):
    data = save_blobs(tmp_path / "many.npz", 6000, noise=0.15)
    summary = leaky(tmp_path, data=data, rounds=300, audit={"cycles": 1}).run()
    found = np.mean([client.found for client in summary.clients.values()])
    assert 0.01 < summary.audits[0].tail.value / 2 < found < 2 * summary.audits[0].tail.value


def test_a_users_records_are_sampled_scored_and_withdrawn_together(tmp_path):
    (x, y), users = blobs(2400, noise=0.6), np.random.default_rng(0).integers(800, size=2400)
    with (tmp_path / "data.csv").open("w") as file:
        header = ["Who", *(f"x{i}" for i in range(40)), "label"]
        rows = ([f"user {user}", *row, k] for user, row, k in zip(users, x, y, strict=True))
        csv.writer(file).writerows([header, *rows])
    run = leaky(tmp_path, data=tmp_path / "data.csv", user="who", audit={"cycles": 2})
    first, _ = run.run().audits
    parties, shadow = run.parties, run.parties.holdings.shadow
    assert parties.holdings.schema.shape == (40,)
    everyone = [parties.shadow, parties.test, *parties.clients.values()]
    for one, other in itertools.combinations(everyone, 2):
        assert not set(one.column("who").values) & set(other.column("who").values)
    assert not set(parties.holdings.anchor.keys) & set(shadow.keys)
    assert first.verdict == "leaking"
    assert first.sealed == shadow.sealed.sum() < len(shadow.samples) / 2

    planted = []
    for name in parties.clients:
        rows = table_of(run, name)
        assert {row["status"] for row in rows} == {"member", "holdout", "withdrawn"}
        distinct = {(row["who"], row["posterior"], row["status"]) for row in rows}
        assert len(distinct) == len({row["who"] for row in rows}) < len(rows)
        (ledger,) = run.client_settings[name].state.glob("*/ledger.safetensors")
        planted.append(load_file(ledger)["planted/ids"])
    assert set(np.concatenate(planted)) == set(shadow.samples_of(shadow.member).ids)

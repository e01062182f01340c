"""Nothing that a run hands out holds a rare or identifying value, or tells who is a member."""

import csv
import hashlib
import json
import zlib

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto
from support import InMemory, blobs, leaky, save_blobs

from fedsieve.api.splitting import share_out
from fedsieve.common.data import Schema, read_dataset
from fedsieve.common.errors import InputError
from fedsieve.common.settings import RunSettings, SchemaSettings, ServerSettings
from fedsieve.server import MemoryGrid, open_run
from fedsieve.server.federation.events import Started

pytestmark = pytest.mark.usefixtures("fewer_resamples")

FIRST = ["Ada", "Bo", "Cyrus", "Dara", "Emil", "Fen", "Gus", "Hana", "Ines", "Jo"]
LAST = ["Abara", "Berg", "Costa", "Diaz", "Egan", "Fox", "Gill", "Hale", "Ito", "Juhl"]
PEOPLE = [
    ("reach", lambda p: f"person{p}@example.org"),
    ("reach", lambda p: f"+44 20 7946 {p:04}"),
    ("token", lambda p: f"{p:08x}-1234-4abc-9def-0123456789ab"),
    ("token", lambda p: hashlib.md5(bytes(p)).hexdigest()),
    ("seen by", lambda p: f"{FIRST[p % 10]} {LAST[p // 10]}"),
    ("Patient_ID", lambda p: f"P{p:05}"),
    ("Mobile", lambda p: 7_700_900_000 + p),
    ("customerNo", lambda p: 50_000 + p),
]


def table(path, **columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def fitted(folder, settings=None, **columns):
    count = len(next(iter(columns.values())))
    rest = {"age": np.random.default_rng(0).normal(50, 9, count), "label": np.arange(count) % 2}
    data = read_dataset(str(table(folder / "t.csv", **rest | columns)))
    return Schema.fit(data, data.labels, SchemaSettings(**settings or {})), data


def handed_out(run):
    """Run it. Gives every byte that was sent to a client, and every file that is left."""
    apps, sent = run.apps(), []

    class Tapped(ClientApp):
        def __call__(self, message, context):
            sent.append(message_to_proto(message).SerializeToString())
            return apps[context.node_config["name"]](message, context)

    run.run(MemoryGrid(dict.fromkeys(apps, Tapped())))
    kept = [*run.out.glob("*.safetensors"), *run.out.rglob("offer.*"), run.out / "summary.json"]
    return b"".join([*sent, *(path.read_bytes() for path in kept)])


@pytest.mark.parametrize(("heading", "spell"), PEOPLE)
def test_people_are_no_feature_however_often_they_come(tmp_path, caplog, heading, spell):
    schema, _ = fitted(tmp_path, **{heading: [spell(row % 100) for row in range(5000)]})
    assert [column.name for column in schema.columns] == ["age"]
    assert f"{heading.lower()!r} looks like a person's identity. Set `user`" in caplog.text


@pytest.mark.parametrize(
    ("heading", "spell"),
    [
        ("customer", lambda row: ("new", "returning")[row % 2]),
        ("product name", lambda row: f"sku-{row % 200}"),
        ("income", lambda row: f"{row % 12 + 1}0000-{row % 12 + 1}9999"),
        ("subject", lambda row: f"course {row % 30}"),
        ("shop_id", lambda row: row % 200),
        ("town", lambda row: f"{FIRST[row % 10]}{LAST[row % 90 // 10].lower()} Falls"),
    ],
)
def test_values_that_many_rows_share_keep_their_names(tmp_path, heading, spell):
    values = [spell(row) for row in range(5000)]
    (column,) = (c for c in fitted(tmp_path, **{heading: values})[0].columns if c.name != "age")
    assert set(column.categories) == {str(value).lower() for value in values}


@pytest.mark.parametrize("heading", ["login", "email", "account"])
def test_a_count_under_such_a_heading_stays_a_feature(tmp_path, heading):
    schema, _ = fitted(tmp_path, **{heading: np.arange(500) % 90})
    assert (heading, "number") in [(column.name, column.kind) for column in schema.columns]


def test_rare_values_share_buckets_that_confirm_no_guess(tmp_path):
    rare = [f"remark-{row}" for row in range(400)]
    schema, data = fitted(tmp_path, note=["none"] * 1500 + ["ring a@b.org"] * 100 + rare)
    (_, column), x = schema.columns, schema.features(data)
    assert column.categories == ["none"]
    assert schema.mean[2:] == [0] * column.buckets
    assert (x[1500:, 2:].sum(axis=1) == 1).all()
    used = {zlib.crc32(value.encode()) % column.buckets for value in rare}
    guesses = [zlib.crc32(f"other-{row}".encode()) % column.buckets for row in range(400)]
    assert np.isin(guesses, [*used]).mean() > 0.9


@pytest.mark.parametrize("settings", [{}, {"user": "email"}])
def test_one_persons_many_rows_do_not_make_a_value_common(tmp_path, settings):
    people = np.arange(3000) % 60
    diagnosis = np.where(people == 7, "kuru", "flu")
    emails = [f"p{p}@example.org" for p in people]
    schema, _ = fitted(tmp_path, settings, email=emails, diagnosis=diagnosis)
    assert schema.columns[1].categories == ["flu"]


def test_a_frequent_visitor_among_rare_ones_is_not_named(tmp_path):
    schema, _ = fitted(tmp_path, ref=[f"r{row % 900}" for row in range(4000)] + ["r0"] * 100)
    assert (schema.columns[1].categories, schema.kind) == ([], "table")


@pytest.mark.parametrize("usual", ["", 0, 12.5])
def test_a_lone_number_cannot_be_worked_out_from_its_mean_and_scale(tmp_path, usual):
    first, second = (fitted(tmp_path, fine=[v] + [usual] * 99)[0] for v in (73_218.5, 41_007))
    assert first == second


def test_labels_that_are_people_must_be_listed(tmp_path):
    labels = ["a@example.org", "b@example.org"]
    with pytest.raises(InputError, match="list them all in `classes`"):
        fitted(tmp_path, label=labels * 20)
    assert fitted(tmp_path, {"classes": labels}, label=labels * 20)[0].classes == labels


@pytest.mark.parametrize("user", [None, "email"])
@pytest.mark.parametrize("overlap", [False, True])
def test_no_address_remark_or_hash_of_one_is_handed_out(tmp_path, user, overlap):
    (x, y), people = blobs(2400, noise=0.6), np.random.default_rng(0).integers(600, size=2400)
    columns = {
        "email": np.array([f"person{p}@example.org" for p in people]),
        "remark": np.array([f"oneoff{i}" if i % 20 == 0 else "routine" for i in range(2400)]),
        **{f"x{i}": x[:, i] for i in range(40)},
        "label": y,
    }
    paths = {"data": table(tmp_path / "visits.csv", **columns)}
    if overlap:
        parts = {"data": people < 400, "shadow": people >= 200}
        paths = {
            name: table(tmp_path / f"{name}.csv", **{k: v[rows] for k, v in columns.items()})
            for name, rows in parts.items()
        }
    run = leaky(tmp_path, **paths, user=user, rounds=60, audit={"cycles": 2})
    content = handed_out(run)
    assert json.loads((run.out / "summary.json").read_text())["audits"][0]["shadow_withdrawn"]
    assert b"routine" in content
    assert b"example.org" not in content
    assert b"oneoff" not in content
    hashes = [hashlib.sha256(email.encode()).digest()[:8] for email in set(columns["email"])]
    assert not any(digest in content for digest in hashes)


def test_a_recommender_whose_items_give_their_raters_away_does_not_pass(tmp_path):
    rng = np.random.default_rng(0)
    ratings = {"user_id": rng.integers(500, size=6000), "item_id": rng.integers(3000, size=6000)}
    data = table(tmp_path / "ratings.csv", **ratings, label=rng.normal(size=6000))
    settings = {"clients": 3, "rounds": 12, "training": {"momentum": 0}, "audit": {"cycles": 1}}
    (audit,) = InMemory(tmp_path, data=data, **settings).run().audits
    assert audit.verdict == "leaking"
    assert audit.auc.value > 0.8


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("aB3x", "Ab3X", False),
        ("007", "7", False),
        ("1e3", "1000", False),
        ("7.0", "7", True),
        ("Ann@Example.org", "ann@example.org", True),
    ],
)
def test_ids_are_told_apart_as_written(tmp_path, first, second, same):
    settings = {"user": "who", "columns": {"item": "id"}}
    ids = [first, second, *(f"u{row % 30}" for row in range(98))]
    schema, data = fitted(tmp_path, settings, who=ids, item=ids)
    samples = schema.encode(data)
    assert (samples.users[0] == samples.users[1]) == same
    assert (samples.x[0, -1] == samples.x[1, -1]) == same


def test_a_server_draws_a_secret_keeps_it_and_never_hands_it_out(tmp_path):
    seed = 7_402_958_116_305_847  # so long and irregular that no measured figure spells it
    run = leaky(tmp_path, seed=seed, rounds=20, audit={"cycles": 1})
    shadow, test = (save_blobs(tmp_path / f"{n}.npz", 1000, seed=n) for n in (1, 2))
    settings = ServerSettings(
        shadow=shadow,
        test=test,
        seed=seed,
        model="mlp",
        clients=4,
        rounds=20,
        audit={"cycles": 1, "folds": False},
    )
    members, secrets = [], []

    def serve(out, grid=None, crash=False):
        def listen(event):
            if isinstance(event, Started):
                members.append(set(event.holdings.shadow.keys[event.holdings.shadow.member]))
                secrets.append(event.holdings.setup.secret)
            elif crash:
                raise ZeroDivisionError

        with open_run(out, settings, resume=True, on_event=listen) as opened:
            return opened.conduct(grid or MemoryGrid(run.apps()))

    for out in (run.out, tmp_path / "other"):
        with pytest.raises(ZeroDivisionError):
            serve(out, crash=True)
    assert (run.out / "state" / "setup.safetensors").stat().st_mode & 0o077 == 0
    run.run = lambda grid: serve(run.out, grid)
    content = handed_out(run)
    assert members[0] == members[2]
    assert len(members[0] & members[1]) < 0.6 * len(members[0])
    assert str(seed).encode() not in content
    left = b"".join(path.read_bytes() for path in run.out.rglob("*") if path.is_file())
    assert str(secrets[0]).encode() not in content + left
    assert serve(run.out).rounds == 20  # a finished run needs no secret to say how it ended

    (tmp_path / "other" / "state" / "setup.safetensors").unlink()
    with pytest.raises(InputError, match="which holds its secret, is missing"):
        serve(tmp_path / "other")


def test_run_repeats_but_its_members_do_not_follow_from_the_seed_and_shadow_file(tmp_path):
    shadow, test = (save_blobs(tmp_path / f"{seed}.npz", 1000, seed=seed) for seed in (1, 2))

    def members(seed):
        data = save_blobs(tmp_path / "data.npz", 200, seed=seed)
        held = share_out(RunSettings(data=data, shadow=shadow, test=test)).holdings.shadow
        return set(held.keys[held.member])

    assert members(3) == members(3)
    assert len(members(3) & members(4)) < 0.6 * len(members(3))

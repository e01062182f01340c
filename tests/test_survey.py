"""A server with no data of its own."""

import csv

import numpy as np
import pytest
from support import free_port, summary_of

from fedsieve import api
from fedsieve.common.data import Schema, read_dataset
from fedsieve.common.data.columns import Column
from fedsieve.common.data.profiles import is_coherent, merged_schema, profile_of
from fedsieve.common.settings import SchemaSettings

SETTINGS = SchemaSettings()


def site(folder, seed, count=300, labels=None):
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(50 + seed, 10, count).round(1), rng.choice(["east", "west"], count)
    columns = {
        "age": age,
        "ward": [f"annex-{seed}-{row}" if row < 3 else name for row, name in enumerate(ward)],
        "email": [f"person{seed}.{row}@example.org" for row in range(count)],
        "label": np.where(age + 8 * (ward == "east") > 55, "ill", "well")
        if labels is None
        else labels,
    }
    with (path := folder / f"site-{seed}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def profiles(folder, **options):
    return [profile_of(read_dataset(site(folder, seed, **options)), SETTINGS) for seed in range(4)]


def layout_of(schema):
    return schema.model_dump(
        exclude={"mean": True, "scale": True, "columns": {"__all__": {"knots"}}}
    )


def test_the_merged_schema_is_close_to_that_of_the_pooled_rows(tmp_path):
    merged = merged_schema(profiles(tmp_path), SETTINGS, faulty=1)
    first, *rest = map(read_dataset, sorted(tmp_path.glob("*.csv")))
    pooled = Schema.fit(data := sum(rest, first), data.labels)
    assert layout_of(merged) == layout_of(pooled)
    quartiles = (np.quantile(s.columns[0].knots, [0.25, 0.5, 0.75]) for s in (merged, pooled))
    np.testing.assert_allclose(*quartiles, atol=3)
    np.testing.assert_allclose(merged.features(data), pooled.features(data), atol=0.15)


def test_a_profile_holds_no_rare_value(tmp_path):
    prices = np.random.default_rng(0).integers(100_000, 999_999, 300)
    text = profiles(tmp_path, labels=prices)[0].model_dump_json()
    assert not any(str(value) in text for value in ["annex", "example.org", *prices])
    assert not merged_schema(profiles(tmp_path, labels=prices), SETTINGS, faulty=1).classes


@pytest.mark.parametrize(
    "lie",
    [
        {"mean": [1e30] * 11, "scale": [1e-30] * 11},
        {"classes": ["<script>", *map(str, range(900))]},
        {"classes": [], "target": (1e9, 1e-9), "user": "age", "limit": None},
        {"columns": [], "shape": (3, 64, 64), "mean": [0], "scale": [1], "media": "image"},
        {"columns": [Column(name="age", kind="text", buckets=11)]},
    ],
)
def test_a_liar_cannot_spoil_it(tmp_path, lie):
    *honest, last = profiles(tmp_path)
    liar = last.model_copy(update=lie)
    assert is_coherent(liar)
    spoiled, fair = (merged_schema([first, *honest], SETTINGS, faulty=1) for first in (liar, last))
    assert layout_of(spoiled) == layout_of(fair)
    data = read_dataset(tmp_path / "site-0.csv")
    np.testing.assert_allclose(spoiled.features(data), fair.features(data), atol=0.3)


WIDE = [Column(name=str(i), kind="text", buckets=2**18) for i in range(64)]


@pytest.mark.parametrize(
    "lie",
    [
        {"scale": [0] * 11},
        {"mean": [0]},
        {"shape": (10**12,)},
        {"columns": WIDE, "shape": (2**24,), "mean": [0], "scale": [1]},
    ],
)
def test_a_profile_that_contradicts_itself_or_is_huge_is_refused(tmp_path, lie):
    assert not is_coherent(profiles(tmp_path)[0].model_copy(update=lie))


def test_deployed_clients_are_left_with_a_model_that_passed(tmp_path, processes, authority):
    address, names = f"127.0.0.1:{free_port()}", ["north", "south", "west"]
    flags = ["--certs", authority.folder / "server", "--listen", address, "--out", "out"]
    flags += ["--clients", 3, "--label", "label", "--model", "linear", "--rounds", 25]
    started = [processes.start("server", "server", *flags)]
    for seed, name in enumerate(names):
        own = ["--data", site(tmp_path, seed, 1200), "--certs", authority.issue_client(name)]
        started.append(processes.start(name, "client", "--server", address, "--state", name, *own))
    assert [process.wait(300) for process in started] == [0] * 4, processes.output("server")
    summary = summary_of(tmp_path / "out")
    assert (summary["verdict"], summary["has_test_data"]) == ("passed", False)
    (folder,) = (path.parent for path in tmp_path.glob("west/*/report.html"))
    unseen = read_dataset(path := site(tmp_path, 3))
    assert (
        np.mean(np.take(["ill", "well"], api.Predictor(folder)(path).argmax(1)) == unseen.labels)
        > 0.85
    )
    assert b"annex" not in (folder / "model.safetensors").read_bytes()

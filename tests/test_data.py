import gzip
import struct

import numpy as np
import pytest
from support import blobs

from fedsieve.api.splitting import share_out
from fedsieve.common.data import Schema, read_dataset, write_npz
from fedsieve.common.errors import InputError
from fedsieve.common.settings import RunSettings

CLEAN = "age,height,city,label\n30,1.75,Oslo,yes\n41,1.6,Rome,no\n52,,Oslo,no\n"


def read(tmp_path, text, **options):
    (tmp_path / "table.csv").write_text(text, newline="")
    return read_dataset(tmp_path / "table.csv", **options)


def test_a_table_is_standardised_and_one_hot(tmp_path):
    data = read(tmp_path, CLEAN + 9 * CLEAN.partition("\n")[2])
    samples = Schema.fit(data, data.labels).encode(data)[:3]
    age = np.array([-11, 0, 11]) / np.std([30, 41, 52])
    expected = np.column_stack(
        [age, np.array([1, -2, 1]) / 3, np.array([-1, 2, -1]) / 3, [1, -1, 0]]
    )
    np.testing.assert_allclose(samples.x, expected, atol=1e-6)
    assert samples.y.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("Oslo", "\uff2fslo", 1).replace("41", "\uff141"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Customers\nExported today,,,\n\n" + CLEAN.replace("no\n", "no\n,,,\n\n"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n", ",\n").replace("52,,", "52,N/A,"),
        'label,city,age,height\nYes.,"Oslo",30.0,1.75\nno,rome,41,1.60\nNo,Oslo,52,?\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_same_samples(tmp_path, text):
    clean = read(tmp_path, CLEAN)
    schema, data = Schema.fit(clean, clean.labels), read(tmp_path, text)
    assert Schema.fit(data, data.labels) == schema
    assert schema.encode(data).ids.tolist() == schema.encode(clean).ids.tolist()
    write_npz(tmp_path / "copy.npz", data)
    assert (
        schema.encode(read_dataset(tmp_path / "copy.npz")).ids.tolist()
        == schema.encode(clean).ids.tolist()
    )


def test_no_header_loses_no_row(tmp_path):
    assert len(read(tmp_path, CLEAN.partition("\n")[2], label="4")) == 3


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "is empty"),
        (CLEAN + "1,2\n", "line 5: 2 cells"),
        (CLEAN + "1,2,Oslo,\n", "line 5: no label"),
        (CLEAN + "forty,2,Oslo,no\n", "line 5: 'forty' in column 'age'"),
        (CLEAN + "Total,3.35,,3\n", "line 5: this is a row of totals"),
        ("a;label\n1.234;x\n56;y\n", "decimals or thousands"),
        (CLEAN + CLEAN, "line 5: the header appears again"),
        (CLEAN.replace("label", "outcome"), "needs --label. Its columns are age, height"),
        (CLEAN.replace("height", "Age"), "two columns named 'age'"),
        ("a;label\n1,234;x\n5,678;y\n", "decimals or thousands"),
        ("id,label\n" + "".join(f"u{i},{i % 2}\n" for i in range(50)), "has no feature columns"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, named):
    with pytest.raises(InputError, match=named):
        data = read(tmp_path, text)
        Schema.fit(data, data.labels).encode(data)


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({"images": [[1]]}, "named x and y"),
        ({"x": [[1], [2]]}, "no labels"),
        ({"x": [[1], [2]], "y": [0]}, "one value for each"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "sample 1 holds NaN"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "pickle"),
        ({"x": [[1], [2]], "y": [0, 0]}, "needs 2 to"),
    ],
)
def test_a_bad_npz_is_refused_with_its_cause(tmp_path, arrays, named):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=named):
        data = read_dataset(tmp_path / "data.npz")
        Schema.fit(data, data.labels)


def test_idx(tmp_path):
    images = tmp_path / "t-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2, 2, 3) + bytes(range(12))))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">2I", 0x801, 2) + b"\7\1")
    )
    data = read_dataset(images)
    assert data.x.tolist() == np.arange(12).reshape(2, 2, 3).tolist()
    assert data.labels.tolist() == ["7", "1"]
    images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2**30, 2**10, 1)))
    with pytest.raises(InputError, match="the limit is 64 GiB"):
        read_dataset(images)


def test_copies_go_to_one_party_and_no_sample_is_lost(tmp_path):
    x, y = blobs(300)
    np.savez(tmp_path / "data.npz", x=[*x, *x[:150]], y=[*y, *y[:150]])
    parties = share_out(RunSettings(data=tmp_path / "data.npz"))
    held = parties.holdings
    parts = [
        held.shadow.samples,
        held.anchor,
        held.test,
        *map(held.schema.encode, parties.clients.values()),
    ]
    assert (
        sum(len(set(part.ids)) for part in parts)
        == len({i for part in parts for i in part.ids})
        == 300
    )


def test_adult(public_data):
    train, test = (
        read_dataset(public_data / f"adult-{n}.csv", label="15") for n in ("train", "test")
    )
    schema = Schema.fit(train, train.labels)
    assert schema.classes == ["<=50k", ">50k"]
    assert np.bincount(schema.encode(train).y).tolist() == [24_720, 7_841]
    assert np.bincount(schema.encode(test).y).tolist() == [12_435, 3_846]

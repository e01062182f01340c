"""Tables in every format, with dates, text and ids."""

import csv
import datetime
import json
from dataclasses import replace

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from fedsieve.api.splitting import share_out
from fedsieve.common.data import Schema, read_dataset, write_npz
from fedsieve.common.errors import InputError
from fedsieve.common.settings import RunSettings, SchemaSettings

HEADER = ["Seen", "Amount", "Note", "Shop ID", "Receipt", "Member", "Label"]
ROWS = [
    [
        datetime.date(2026, 1 + i % 12, 1 + i % 28),
        None if i == 3 else i / 4,
        f'He said "no", then word{i} and left',
        i % 30,
        f"r-{i}",
        i % 3 == 0,
        ("yes", "no")[i % 2],
    ]
    for i in range(100)
]


def save_csv(path, rows=ROWS, spell=str, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows([HEADER, *([spell(r[0]), *r[1:]] for r in rows)])
    return path


def save_xlsx(path):
    book = openpyxl.Workbook()
    for row in [["Sales"], [], HEADER, *ROWS[:50], [], *ROWS[50:]]:
        book.active.append(row)
    book.create_sheet("Notes", 0).append(["Exported today"])
    book.save(path)


def save_json_lines(path):
    records = [{k: v for k, v in zip(HEADER, r, strict=True) if v is not None} for r in ROWS]
    path.write_text("".join(json.dumps(r, default=str) + "\n\n" for r in records))


def save_parquet(path):
    columns = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(dict(reversed(columns.items()))), path)


@pytest.fixture
def clean(tmp_path):
    data = read_dataset(save_csv(tmp_path / "clean.csv"))
    return data, Schema.fit(data, data.labels)


def test_each_kind_of_column_is_recognised(clean):
    data, schema = clean
    kinds = {column.name: column.kind for column in schema.columns}
    assert kinds == {
        "amount": "number",
        "member": "category",
        "note": "text",
        "seen": "date",
        "shop id": "category",
    }
    x = Schema.fit(data, data.labels, SchemaSettings(model="factors")).encode(data).x
    assert len(set(x[:, -1])) == 30
    assert (x[:30, -1] == x[30:60, -1]).all()
    days = [row[0].toordinal() for row in ROWS]
    assert np.corrcoef(x[:, -8], days)[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.xlsx", save_xlsx),
        ("t.jsonl", save_json_lines),
        ("t.parquet", save_parquet),
        ("t.tsv", lambda path: save_csv(path, delimiter="\t")),
        *(
            ("t.csv", lambda path, style=style: save_csv(path, spell=lambda day: f"{day:{style}}"))
            for style in ("%d.%m.%Y", "%m/%d/%y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%FT00:00Z")
        ),
    ],
)
def test_every_format_and_date_spelling_gives_the_same_samples(tmp_path, clean, name, save):
    save(tmp_path / name)
    data, (expected, schema) = read_dataset(tmp_path / name), clean
    assert Schema.fit(data, data.labels) == schema
    assert schema.encode(data).ids.tolist() == schema.encode(expected).ids.tolist()


def test_a_date_that_reads_two_ways_needs_a_setting(tmp_path, clean):
    path = save_csv(tmp_path / "t.csv", ROWS[1:10], lambda day: f"{day:%d/%m/%Y}")
    with pytest.raises(InputError, match=r"line 2, column 'seen': '02/02/2026' could have the day"):
        read_dataset(path)
    data, schema = clean
    assert (
        schema.encode(read_dataset(path, day_first=True)).ids == schema.encode(data).ids[1:10]
    ).all()


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("t.jsonl", b'{"a": 1, "y": 0}\n{"a": \n', "line 2: not a JSON object"),
        ("t.jsonl", b'{"a": [1], "y": 0}\n', "line 1 holds a list"),
        ("t.jsonl", b"[" * 100_000, "line 1: not a JSON object"),
        ("t.xlsx", b"PK no workbook", "cannot read"),
        ("t.parquet", b"PAR1", "cannot read"),
        ("t.csv", b'a,y\n1,0\n2,"1\n3,0\n', "line 3: a quote is not closed"),
        ("t.csv", b"a,y\n2026-01-20,0\n2026-01-21,0\n2026-02-30,1\n", "line 4.*is not a date"),
        ("t.csv", b"a,y\n20/01/2026,0\n01/20/2026,1\n", "line 3.*has the month first"),
    ],
)
def test_damage_is_named(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=named):
        read_dataset(tmp_path / name)


def test_a_part_of_a_table_is_saved_with_nothing_of_the_rest(tmp_path, clean):
    write_npz(tmp_path / "part.npz", clean[0][:5])
    content = (tmp_path / "part.npz").read_bytes()
    assert b"word4 " in content
    assert b"word5 " not in content


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        ("1 2 3", "auto", 3),
        ("1 2.5 3", "auto", 0),
        ("1 2 3", "regression", 0),
        ("0.5 1.5", "auto", 2),
    ],
)
def test_amounts_are_told_from_classes(clean, labels, task, classes):
    data = clean[0][:6]
    data = replace(data, labels=np.resize(labels.split(), 6))
    assert len(Schema.fit(data, data.labels, SchemaSettings(task=task)).classes) == classes


def test_one_path_for_each_client(tmp_path):
    paths = [save_csv(tmp_path / "a.csv", ROWS[:60]), tmp_path / "b.jsonl"]
    # The second lacks a class, has a category of its own, and orders its columns differently.
    odd = [dict(zip(HEADER, [*r[:5], "maybe", "yes"], strict=True)) for r in ROWS[60:]]
    paths[1].write_text("\n".join(json.dumps(dict(reversed(r.items())), default=str) for r in odd))
    parties = share_out(RunSettings(data=paths))
    first, second = parties.clients.values()
    receipts = [
        sorted(int(cell[2:]) for cell in p.column("receipt").values) for p in (first, second)
    ]
    assert receipts == [list(range(60)), list(range(60, 100))]
    assert (parties.shadow, parties.test) == (None, None)


def test_the_public_tables_lose_no_row(public_data):
    sms = read_dataset(public_data / "sms.tsv", label="1")
    assert np.unique(sms.labels, return_counts=True)[1].tolist() == [4827, 747]
    ratings = read_dataset(public_data / "movielens" / "ratings.csv", label="rating")
    schema = Schema.fit(ratings, np.unique(ratings.labels))
    assert (len(ratings), schema.kind, schema.user, schema.classes) == (
        100_836,
        "ids",
        "userid",
        [],
    )
    assert len(read_dataset(public_data / "german-credit.csv", label="21")) == 1000


def test_the_latest_rows_are_the_test_data(tmp_path):
    parties = share_out(RunSettings(data=save_csv(tmp_path / "t.csv"), time="Seen"))
    earlier = [
        day for p in (parties.shadow, *parties.clients.values()) for day in p.present("seen")
    ]
    assert len(parties.test) == 15
    assert min(parties.test.present("seen")) >= max(earlier)

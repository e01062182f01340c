"""Tables as people really have them give the samples of a tidy one, or a message."""

import gzip
import io
import logging
import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import pandas
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st
from support import InMemory

from fedsieve import api
from fedsieve.common.data import Schema, read_dataset, write_npz
from fedsieve.common.data.rows import Rows
from fedsieve.common.errors import InputError
from fedsieve.common.settings import SchemaSettings

RNG = np.random.default_rng(0)
FRAME = pandas.DataFrame(
    {
        "town": np.repeat(["Zürich", "Málaga", "Leeds", "São Paulo"], 25),
        "paid": RNG.integers(-50_000, 900_000, 100) / 4,
        "label": RNG.choice(["yes", "no"], 100),
    }
)
TEXT = FRAME.to_csv(index=False)


def fitted(data, **given):
    return Schema.fit(data, data.labels, SchemaSettings(**given))


def read(tmp_path, content, name="t.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset(tmp_path / name, **options)


def assert_tidy(tmp_path, data):
    tidy = read(tmp_path, TEXT, "tidy.csv")
    np.testing.assert_array_equal(fitted(data).encode(data).ids, fitted(tidy).encode(tidy).ids)


def workbook(change=lambda sheet: None):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in [list(FRAME), *FRAME.to_numpy().tolist()]:
        book.active.append(row)
    change(book.active)
    book.save(content)
    return content.getvalue()


def old_workbook():
    book, content = xlwt.Workbook(), io.BytesIO()
    sheet = book.add_sheet("one")
    for (row, column), value in np.ndenumerate(np.array([list(FRAME), *FRAME.to_numpy()], object)):
        sheet.write(row, column, value)
    book.save(content)
    return content.getvalue()


def open_workbook():
    FRAME.to_excel(content := io.BytesIO(), engine="odf", index=False)
    return content.getvalue()


def merge_towns(sheet):
    for top in range(2, 100, 25):
        sheet.merge_cells(f"A{top}:A{top + 24}")


def with_paid(spell, separator=","):
    return FRAME.assign(paid=FRAME.paid.map(spell)).to_csv(index=False, sep=separator)


SWAPPED, ARABIC = str.maketrans(",.", ".,"), str.maketrans("0123456789,.", "٠١٢٣٤٥٦٧٨٩\u066c\u066b")
SAVED = {
    "windows.csv": lambda: TEXT.encode("cp1252"),
    "unicode.txt": lambda: TEXT.replace(",", "\t").encode("utf-16"),
    "packed.csv.gz": lambda: gzip.compress(TEXT.encode()),
    "trailing.csv": lambda: TEXT.replace("\n", ",,,\n"),
    "ragged.csv": lambda: TEXT.replace("yes\n", "yes,,\n", 9),
    "short-header.csv": lambda: TEXT.replace("\n", ",\n").replace("label,", "label"),
    "titled.csv": lambda: f"2026\nSales, by town\n\n{TEXT}\nSource: the ledger\n",
    "unit-row.csv": lambda: TEXT.replace("label\n", "label\n,(EUR),yes or no\n"),
    "no-units.csv": lambda: TEXT.replace("label\n", "label\n,-,\n"),
    "counter.csv": lambda: FRAME.to_csv(),
    "named-counter.csv": lambda: FRAME.assign(VisitNo=np.arange(100) + 500).to_csv(index=False),
    "dollars.csv": lambda: with_paid(lambda v: f"(${-v:,.2f})" if v < 0 else f"${v:,.2f}"),
    "euros.csv": lambda: with_paid(lambda v: f"{v:,.2f}\xa0€".translate(SWAPPED), ";"),
    "francs.csv": lambda: with_paid(lambda v: f"CHF {v:,.2f}".replace(",", "’")),
    "dirhams.csv": lambda: with_paid(lambda v: f"{v:,.2f}".translate(ARABIC)),
    "units.csv": lambda: with_paid(lambda v: f"{v} mg/dL"),
    "percent.csv": lambda: with_paid(lambda v: f"{100 * v:.0f}%"),
    "note.xlsx": lambda: workbook(lambda sheet: sheet.cell(1, 8, "Source: monthly export")),
    "far.xlsx": lambda: workbook(lambda sheet: sheet.cell(2**20, 2**14, "x")),
    "merged.xlsx": lambda: workbook(merge_towns),
    "old.xls": old_workbook,
    "open.ods": open_workbook,
}


@pytest.mark.parametrize("name", SAVED)
def test_an_untidy_file_gives_the_tidy_samples(tmp_path, name):
    assert_tidy(tmp_path, read(tmp_path, SAVED[name](), name))


def test_a_parquet_folder_may_be_partitioned_and_hold_lists(tmp_path):
    table = pa.table(FRAME).append_column("tags", pa.array([["a"]] * 100))
    pyarrow.parquet.write_to_dataset(table, tmp_path / "parts", partition_cols=["town"])
    with pytest.raises(InputError, match=r"'tags' holds list.*ignore"):
        read_dataset(tmp_path / "parts")
    data = read_dataset(tmp_path / "parts", ignore=["tags"])
    rows = zip(
        data.texts("town").to_pylist(), data.texts("paid").to_pylist(), data.labels, strict=True
    )
    assert {(town, float(paid), label) for town, paid, label in rows} == set(
        FRAME.itertuples(False)
    )


def test_a_data_frame_is_checked_as_its_file_is(tmp_path):
    (tmp_path / "t.csv").write_text(TEXT)
    shuffled = FRAME.sample(frac=1, random_state=0)
    assert api.check(shuffled) == api.check(pa.table(FRAME)) == api.check(tmp_path / "t.csv")


def test_a_record_with_no_values_is_still_predicted_for(tmp_path):
    pyarrow.parquet.write_table(pa.table({"id": [1, 2], "a": [None, 3]}), tmp_path / "t.parquet")
    assert len(read_dataset(tmp_path / "t.parquet", ignore=["id"], labelled=False)) == 2


CELLS = st.text('ab ,;|"\n', max_size=6).map(lambda text: f"x{text}x")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(CELLS, min_size=3, max_size=8), st.sampled_from(",;\t|"))
def test_any_quoted_text_comes_back_with_its_line(tmp_path_factory, cells, separator):
    frame = pandas.DataFrame({"n": range(len(cells)), "note": cells, "label": "a"})
    data = read(tmp_path_factory.mktemp("quoted"), frame.to_csv(index=False, sep=separator))
    assert data.texts("note").to_pylist() == cells
    assert np.diff(data.rows).tolist() == [1 + cell.count("\n") for cell in cells[:-1]]


@pytest.mark.parametrize(
    ("text", "label", "shape"),
    [
        ("red,,,yes\nblue,,,no\n" + "red,1,2,yes\nblue,3,4,no\n" * 9, "4", (20, 3)),
        ("1,a|b,yes\n2,c|d,no\n" * 9, "3", (18, 2)),
        ("1,5|2,5|0\n2,5|3,5|1\n" * 9, "3", (18, 2)),
        ("text,label\n" + "很好\uff0c第一次购买,a\n太差\uff0c第二次,b\n" * 9, None, (18, 1)),
    ],
)
def test_no_row_or_column_is_lost_to_a_guess(tmp_path, text, label, shape):
    assert read(tmp_path, text, label=label).x.shape == shape


def one_column(tmp_path, cells, name="a", **options):
    frame = pandas.DataFrame({name: cells, "b": np.arange(len(cells)) % 7 / 2})
    return read(tmp_path, frame.assign(y=frame.index % 2).to_csv(index=False), **options)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("a", ["-", "#VALUE!", *(f"{i % 40}" for i in range(98))], "number"),
        ("a", [f"2024-01-20 {i % 24}:05" for i in range(100)], "date"),
        ("a", [f"{'AB ' * (i % 4 == 0)}{7000 + i}" for i in range(100)], None),
        ("a", [f"很好\uff0c第{i}次购买" for i in range(100)], "text"),
        ("a", ["1", "2", "2a", "3+"] * 25, "category"),
        ("a", ["9th", "10th", "11th", "12th"] * 25, "category"),
        ("a", ["A11", "A12", "A13", "A14"] * 25, "category"),
        ("a", ["02134", "10115", "75001", "01067"] * 25, "category"),
        ("zip code", ["2134", "10115", "75001", "1067"] * 25, "category"),
        ("visit date", np.arange(100) + 45_000, "date"),
        ("sales to date", np.arange(100) * 7 + 45_000, "number"),
        ("day", np.arange(100), "number"),
        ("income", RNG.choice(10**6, 100, replace=False), "number"),
    ],
)
def test_a_columns_kind_is_found(tmp_path, name, cells, kind):
    schema = fitted(data := one_column(tmp_path, cells, name))
    assert {column.name: column.kind for column in schema.columns}.get(name) == kind
    assert np.isfinite(schema.encode(data).x).all()


def test_a_spreadsheets_day_numbers_are_the_same_dates(tmp_path):
    days = pd.date_range("2023-03-15", periods=60)  # its first is day 45000
    schema = fitted(written := one_column(tmp_path, days.strftime("%d.%m.%Y"), "seen"))
    numbered = one_column(tmp_path, np.arange(60) + 45_000, "seen")
    np.testing.assert_array_equal(schema.encode(numbered).x, schema.encode(written).x)


def test_a_first_row_with_a_mistake_is_not_taken_for_units(tmp_path):
    with pytest.raises(InputError, match="line 2: 'abc'"):
        fitted(read(tmp_path, TEXT.replace("label\n", "label\nOslo,abc,yes\n")))


def test_units_and_marks_are_never_guessed(tmp_path):
    with pytest.raises(InputError, match="mixes the units kg and lb"):
        fitted(one_column(tmp_path, [f"{i} {('kg', 'lb')[i % 2]}" for i in range(60)]))
    in_kilos = fitted(one_column(tmp_path, [f"{i} kg" for i in range(60)]))
    with pytest.raises(InputError, match="line 2: '3 lb' in column 'a' is not a number in kg"):
        in_kilos.encode(one_column(tmp_path, ["3 lb", "4 lb"]))
    with pytest.raises(InputError, match="set `decimal`"):
        read(tmp_path, unclear := 'a,y\n"1,234",0\n56,1\n')
    for mark, value in {".": "1234", ",": "1.234"}.items():
        assert read(tmp_path, unclear, decimal=mark).column("a").values[0] == value


def test_a_stored_category_still_matches_once_its_number_is_respelled(tmp_path):
    data = one_column(tmp_path, ["0,5 l", "1,5 l"] * 30)
    schema = fitted(data, columns={"a": "category"})
    as_stored = schema.columns[0].model_copy(update={"categories": ["0,5 l", "1,5 l"]})
    stored = schema.model_copy(update={"columns": [as_stored, *schema.columns[1:]]})
    np.testing.assert_array_equal(stored.features(data), schema.features(data))


def test_formulas_without_values_are_named(tmp_path):
    content = workbook(lambda sheet: [sheet.cell(row, 2, "=1+1") for row in range(2, 102)])
    with pytest.raises(InputError, match="cell B2: its formulas have no saved values"):
        read(tmp_path, content, "t.xlsx")


def test_a_code_for_missing_does_not_flatten_the_other_values(tmp_path):
    ages = np.where(np.arange(400) % 40, RNG.integers(18, 90, 400), 9_999_999)
    schema = fitted(one_column(tmp_path, ages))
    assert (schema.mean[0], schema.scale[0]) == pytest.approx(
        (ages[ages < 99].mean(), ages[ages < 99].std())
    )


def test_rows_with_no_label_are_counted_and_may_be_skipped(tmp_path, caplog):
    text = "a,y\n1,yes\n2,NA\n3,no\n4,\n"
    with pytest.raises(InputError, match=r'line 3: no label. 2 of the 4 rows.*"skip".*"class"'):
        read(tmp_path, text)
    with caplog.at_level(logging.WARNING):
        assert read(tmp_path, text, unlabelled="skip").rows.tolist() == [2, 4]
    assert "skipped 2 rows" in caplog.text
    assert read(tmp_path, text[:-3], unlabelled="class").labels.tolist() == ["yes", "na", "no"]
    assert read(tmp_path, "a,y\n1,EU\n2,NA\n3,SA\n").labels.tolist() == ["eu", "na", "sa"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (RNG.integers(50, 400, 600) * 1000, 0),
        ([f"${price}" for price in RNG.integers(50, 400, 600)], 0),
        (np.arange(600) % 26, 26),
        (RNG.integers(18, 90, 600), None),
        (RNG.poisson(20, 600), None),
    ],
)
def test_whole_amounts_are_not_taken_for_classes(tmp_path, labels, classes):
    data = replace(one_column(tmp_path, RNG.normal(size=600)), labels=np.array(labels, str))
    if classes is None:
        with pytest.raises(InputError, match="--task regression or --task classification"):
            fitted(data)
    else:
        assert len(fitted(data).classes) == classes
        assert len(np.unique(fitted(data).encode(data).y)) == len(set(labels))


def test_words_are_held_sparsely_and_read_as_if_dense(tmp_path):
    data = one_column(tmp_path, [f"word{i % 97} and {'x' * (i % 13)} so" for i in range(1300)])
    write_npz(tmp_path / "copy.npz", data)
    schema, rows = fitted(data), np.array([1299, 3, 3, 700])
    held, few = schema.encode(read_dataset(tmp_path / "copy.npz")), schema.encode(data[rows])
    assert (type(held.x), type(few.x)) == (Rows, np.ndarray)
    assert held.x.parts[0].values.size < 20 * len(data)
    np.testing.assert_array_equal(held.x[rows], few.x)
    np.testing.assert_array_equal(held.ids[rows], few.ids)


@pytest.mark.parametrize("heading", ["Date of birth", "since"])
def test_two_digit_years_of_old_dates_stay_in_the_past(tmp_path, heading):
    days = pd.date_range("1945-01-01", "2005-01-01", periods=80, normalize=True)
    features = []
    for spelling in ("%d/%m/%y", "%Y-%m-%d"):
        table = pd.DataFrame({heading: days.strftime(spelling), "label": ["a", "b"] * 40})
        table.to_csv(tmp_path / "data.csv", index=False)
        data = read_dataset(tmp_path / "data.csv")
        features.append(np.asarray(Schema.fit(data, data.labels).features(data)))
    np.testing.assert_allclose(*features, atol=1e-5)


def test_an_ods_file_has_merged_cells_and_no_far_ones(tmp_path):
    rows = [["ward", "age", "label"], *([f"w{i // 3}", 20 + i, "ab"[i % 2]] for i in range(12))]
    table = pd.DataFrame(rows[1:], columns=rows[0]).set_index(["ward", "age"])
    table.to_excel(path := tmp_path / "data.ods", engine="odf")
    assert read_dataset(path).texts("ward").to_pylist() == [row[0] for row in rows[1:]]
    with zipfile.ZipFile(path) as given, zipfile.ZipFile(far := tmp_path / "far.ods", "w") as copy:
        stray = (
            b'<table:table-row table:number-rows-repeated="900000"><table:table-cell/>'
            b"</table:table-row><table:table-row><table:table-cell><text:p>x</text:p>"
            b"</table:table-cell></table:table-row></table:table>"
        )
        for name in given.namelist():
            copy.writestr(name, given.read(name).replace(b"</table:table>", stray))
    with pytest.raises(InputError, match="reach to row 900014"):
        read_dataset(far)


def test_a_polars_frame_reads_as_its_file_does(tmp_path):
    frame = polars.DataFrame({"age": [30 + i % 7 for i in range(40)], "label": ["a", "b"] * 20})
    frame.write_csv(tmp_path / "data.csv")
    assert api.check(frame).columns == api.check(tmp_path / "data.csv").columns


def test_a_table_with_few_possible_rows_is_shared_out_and_learned(tmp_path):
    rows = [f"{('很好', '太差')[i % 2]}\uff0c第{i}次购买,{i % 2}" for i in range(300)]
    (data := tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]), "utf-8")
    summary = InMemory(tmp_path, data=data, clients=3, rounds=30, audit={"enabled": False}).run()
    assert (summary.accuracy, sum(c.samples for c in summary.clients.values())) == (1, 255)

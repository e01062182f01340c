"""Formats that name their own columns: Parquet, JSON Lines and data frames."""

import io
import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedsieve.common.data.dataset import canonical
from fedsieve.common.data.tables.sheet import Reading, Sheet, check_table, columns_of
from fedsieve.common.errors import InputError

_BATCH = 10_000


def is_frame(data: Any) -> bool:
    """Whether it is a pandas or Polars DataFrame, or an Arrow table."""
    return hasattr(data, "__arrow_c_stream__")


def read_frame(frame: Any) -> Sheet:
    table = pa.table(frame)
    check_table(size=table.nbytes, columns=table.num_columns)
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    table = table.select(kept)
    return Sheet(table.columns, np.arange(1, len(table) + 1), table.column_names)


def read_parquet(path: Path, reading: Reading) -> Sheet:
    """A file, or a folder of them, whose subfolders such as `year=2024` give further columns."""
    import pyarrow.parquet

    dataset = pyarrow.parquet.ParquetDataset(path)
    parts = [fragment.metadata for fragment in dataset.fragments]
    check_table(size=sum(part.num_rows * part.num_columns for part in parts))
    return read_frame(dataset.read(use_threads=False))


def read_json_lines(path: Path, reading: Reading) -> Sheet:
    """Arrow's own reader refuses a column that mixes numbers with text, such as `?`."""
    tables, lines, skipped = list[Any](), list[int](), set(map(canonical, reading.ignore))
    with io.TextIOWrapper(pa.input_stream(path), reading.encoding or "utf-8-sig") as file:
        texts = ((line, text) for line, text in enumerate(file, 1) if text.strip())
        while batch := dict(islice(texts, _BATCH)):
            records = [_record(path, line, text, skipped) for line, text in batch.items()]
            names = list(dict.fromkeys(name for record in records for name in record))
            check_table(size=sum(table.nbytes for table in tables), columns=len(names))
            columns = columns_of([record.get(name) for name in names] for record in records)
            tables.append(pa.table(columns, names))
            lines += list(batch) * bool(names)
    table = pa.concat_tables(tables or [pa.table({})], promote_options="default")
    return Sheet(table.columns, np.array(lines, np.int64), table.column_names)


def _record(path: Path, line: int, text: str, skipped: set[str]) -> dict[str, Any]:
    try:
        record = {key.strip().casefold(): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}, line {line}: not a JSON object ({error})") from error
    for name, value in record.items():
        if isinstance(value, list | dict) and canonical(name) not in skipped:
            raise InputError(
                f"{path}, line {line} holds a {type(value).__name__} in {name!r}, not a plain "
                "value. List that column in the setting `ignore`."
            )
    return record

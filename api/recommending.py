"""Each user's best items, by a recommender's predictions."""

from collections.abc import Callable

import numpy as np

from fedsieve.common.data import Dataset, Schema
from fedsieve.common.data.cells import is_number
from fedsieve.common.data.dataset import Cells
from fedsieve.common.data.identities import exact_id
from fedsieve.common.data.samples import Ids, Units, hashes
from fedsieve.common.errors import InputError
from fedsieve.common.scores import Floats

_PAIRS_AT_ONCE = 2**18


def with_blank_columns(data: Dataset, schema: Schema) -> Dataset:
    """A list of items has no time of rating, say. Only the ids must be there."""
    blank = Cells([""], np.zeros(len(data), dtype=np.int32))
    lacking = [c.name for c in schema.columns if c.kind != "id" and c.name not in data.columns]
    if not lacking or not data.columns:
        return data
    columns = {name: data.column(name) for name in data.columns} | dict.fromkeys(lacking, blank)
    return Dataset.table(data.source, columns, data.labels, data.rows)


def top_items(
    schema: Schema,
    catalogue: Dataset,
    history: Dataset,
    predict: Callable[[Dataset], Floats],
    count: int,
) -> tuple[list[str], list[list[object]]]:
    """A header, and rows. An item that a user has rated already is not offered to them."""
    assert schema.user
    names = [column.name for column in schema.columns if column.kind == "id"]
    if lacking := [name for name in names if name not in catalogue.columns]:
        raise InputError(f"{catalogue.source} lacks the column {lacking[0]!r}")
    catalogue = catalogue[Units.of(_item_keys(catalogue, names)).first]
    items, rated = _item_keys(catalogue, names), _item_keys(history, names)
    columns = {name: catalogue.column(name) for name in catalogue.columns}
    ids = list(zip(*(columns[name].texts() for name in names), strict=True))
    spelled = history.column(schema.user)
    users = Cells.of(map(exact_id, spelled.texts()))
    rows: list[list[object]] = []
    step = max(1, _PAIRS_AT_ONCE // len(items))
    for start in range(0, len(users.values), step):
        some = users.values[start : start + step]
        pairs = {n: Cells(c.values, np.tile(c.index, len(some))) for n, c in columns.items()}
        pairs[schema.user] = Cells(some, np.repeat(np.arange(len(some)), len(items)))
        lines = np.tile(catalogue.rows, len(some))
        found = _as_rating(predict(Dataset.table(catalogue.source, pairs, None, lines)), schema)
        for number, ratings in enumerate(found.reshape(len(some), -1), start):
            is_new = ~np.isin(items, rated[users.index == number])
            best = np.flatnonzero(is_new)[np.argsort(-ratings[is_new], kind="stable")[:count]]
            user = users.values[number]
            rows += [[user, n, *ids[i], float(ratings[i])] for n, i in enumerate(best, 1)]
    return [schema.user, "rank", *names, "prediction"], rows


def _item_keys(data: Dataset, names: list[str]) -> Ids:
    cells = zip(*(map(exact_id, data.column(name).texts()) for name in names), strict=True)
    return hashes(repr(ids).encode() for ids in cells)


def _as_rating(predicted: Floats, schema: Schema) -> Floats:
    """For classes that are numbers, such as stars, the expected one. Else the last's chance."""
    if not schema.classes:
        return predicted
    if all(map(is_number, schema.classes)):
        return np.asarray(predicted @ np.array(schema.classes, dtype=float))
    return predicted[:, -1]

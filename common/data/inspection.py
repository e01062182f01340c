"""What looks wrong in a party's own data. It is for the owner, and is never sent."""

from collections.abc import Iterator

import numpy as np

from fedsieve.common.data.cells import is_blank, is_missing
from fedsieve.common.data.columns import Column
from fedsieve.common.data.dataset import Dataset, canonical
from fedsieve.common.data.scaling import far_values
from fedsieve.common.data.schema import Schema
from fedsieve.common.scores import Floats

_SURVEYED, _FEWEST_ROWS = 20_000, 20
_MOSTLY = 0.5
# In the run's standard deviations, and as a ratio of spreads.
_FAR_MEAN, _OTHER_SPREAD = 3, 10
# A value that many rows share, and that lies this many standard deviations from all the others.
_SPIKE_SHARE, _SPIKE_GAP = 0.02, 1.5
_TELLING = 0.99


def oddities(data: Dataset, schema: Schema) -> Iterator[str]:
    """Of the data by itself."""
    data = data[:: 1 + len(data) // _SURVEYED]
    for column in schema.columns:
        if (missing := missing_share(data, column)) > _MOSTLY:
            yield f"The column {column.name!r} is missing in {missing:.0%} of the rows."
        elif len(set(map(canonical, present := data.present(column.name)))) == 1 and not missing:
            yield f"The column {column.name!r} is {present[0][:40]!r} in every row."
        elif column.kind == "number" and (codes := _codes(_numbers(data, column))):
            yield (
                f"The column {column.name!r} has the value {codes[0]:.10g}, far from its others. "
                "If that stands for a missing value, empty those cells."
            )
        if column.kind in ("number", "category") and _tells_the_label(data, column.name):
            yield (
                f"The column {column.name!r} alone tells the label. If it is not known before the "
                "outcome, list it in `ignore`."
            )


def differences(data: Dataset, schema: Schema) -> Iterator[str]:
    """The columns in which the data is unlike the rest of a run's."""
    data, start = data[:: 1 + len(data) // _SURVEYED], 0
    for column in schema.columns if len(data) >= _FEWEST_ROWS and schema.limit else ():
        mean, scale, start = schema.mean[start], schema.scale[start], start + column.width
        found = None
        if missing_share(data, column) == 1:
            found = "it is always missing here"
        elif column.kind == "number":
            numbers = _numbers(data, column)
            own, spread = np.median(numbers), numbers[~far_values(numbers)].std() / scale
            is_measured = scale != 1 and mean != 0  # a flag, or a rare feature, has no real scale
            if is_measured and (
                abs(own - mean) > _FAR_MEAN * scale
                or not 1 / _OTHER_SPREAD < spread < _OTHER_SPREAD
            ):
                found = (
                    f"here it is about {own:.4g} ± {spread * scale:.2g}, and elsewhere "
                    f"{mean:.4g} ± {scale:.2g}"
                )
        elif column.categories and set(column.categories).isdisjoint(
            map(canonical, data.present(column.name))
        ):
            found = f"no value here is one of {', '.join(map(repr, column.categories[:5]))}"
        if found:
            yield f"The column {column.name!r} is unlike the other parties': {found}."


def missing_share(data: Dataset, column: Column) -> float:
    cells = data.column(column.name)
    test = is_blank if column.kind in ("number", "date") else is_missing
    return float(cells.spread(list(map(test, cells.values))).mean())


def _numbers(data: Dataset, column: Column) -> Floats:
    numbers = column.encode(data, str)[:, 0]
    return numbers[np.isfinite(numbers)]


def _codes(numbers: Floats) -> list[float]:
    """Values that may stand for a missing one: far ones, and a common one that lies apart."""
    values, counts = np.unique(numbers, return_counts=True)
    found: list[float] = values[far_values(values)].tolist()
    for end, beside in ((0, 1), (-1, -2)) if len(values) > _FEWEST_ROWS else ():
        rest = numbers[numbers != values[end]]
        is_apart = abs(values[end] - values[beside]) > _SPIKE_GAP * rest.std()
        if is_apart and counts[end] > max(2, _SPIKE_SHARE * len(numbers)):
            found.append(values[end])
    return found


def _tells_the_label(data: Dataset, name: str) -> bool:
    cells, (classes, labels) = (
        data.column(name),
        np.unique(data.require_labels(), return_inverse=True),
    )
    if len(data) < _FEWEST_ROWS * max(len(cells.values), len(classes)) / 2 or len(classes) < 2:
        return False
    table = np.zeros((len(cells.values), len(classes)))
    np.add.at(table, (cells.index, labels), 1)
    wrong, by_chance = len(data) - table.max(axis=1).sum(), len(data) - table.sum(axis=0).max()
    return bool(wrong <= (1 - _TELLING) * by_chance)

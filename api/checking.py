"""Reads a party's data as a run would, and trains nothing."""

from dataclasses import dataclass

import numpy as np

from fedsieve.common.data import Dataset, Schema, read_labelled
from fedsieve.common.data.cells import is_date
from fedsieve.common.data.columns import Column
from fedsieve.common.data.inspection import missing_share, oddities
from fedsieve.common.data.media import decoded, usual_shape
from fedsieve.common.settings import CheckSettings

_SHOWN, _FEW_ROWS = 5, 10


@dataclass(frozen=True)
class Checkup:
    """What `check` finds.

    >>> from fedsieve.api import check
    >>> check("data.npz").samples
    100
    """

    samples: int
    kind: str
    """table, text, ids, image or audio."""
    classes: dict[str, int]
    """How many samples each has. Empty if the label is a number to predict."""
    columns: list[tuple[str, str, float | None, str]]
    """Each one's name, kind, share of missing cells, and values in a few words."""
    warnings: list[str]


def check_data(settings: CheckSettings) -> Checkup:
    data = read_labelled(settings.data, settings)
    if data.media:
        data = decoded(data, usual_shape(data, settings.image_size))
    labels, counts = np.unique(data.require_labels(), return_counts=True)
    schema = Schema.fit(data, labels, settings, partial=True)
    samples, sizes = schema.encode(data), dict(zip(labels.tolist(), counts.tolist(), strict=True))
    classes = {name: sizes.get(name, 0) for name in schema.classes}
    warnings = list(oddities(data, schema))
    if len(classes) == 1:
        warnings.append("Every sample has the same label.")
    if rare := [name for name, count in classes.items() if count < _FEW_ROWS]:
        warnings.append(f"These classes have under {_FEW_ROWS} samples: {_listed(rare)}.")
    if repeats := len(samples) - len(samples.first_copies()):
        warnings.append(f"{repeats} of the samples repeat another.")
    used = {column.name: column for column in schema.columns}
    columns: list[tuple[str, str, float | None, str]] = [
        (name, used[name].kind, missing_share(data, used[name]), _values(data, used[name]))
        if name in used
        else (name, "user" if name == schema.user else "left out", None, "")
        for name in data.columns
    ]
    return Checkup(len(data), schema.kind, classes, columns, warnings)


def _values(data: Dataset, column: Column) -> str:
    if column.kind == "number":
        numbers = column.encode(data, str)[:, 0] * (100 if column.unit == "%" else 1)
        numbers = numbers[np.isfinite(numbers)]
        return (
            f"{numbers.min():.7g} to {numbers.max():.7g} {column.unit}".strip()
            if len(numbers)
            else ""
        )
    present = data.present(column.name)
    if column.kind == "date":
        dates = list(filter(is_date, present))
        return f"{min(dates)[:10]} to {max(dates)[:10]}" if dates else ""
    if column.categories:
        return _listed(column.categories) + ", and rare ones" * bool(column.buckets)
    return f"{len(present)} different"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + f", and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)

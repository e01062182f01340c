"""Whether labels are classes, or numbers to predict."""

from collections.abc import Iterable

import numpy as np

from fedsieve.common.data.amounts import amount_of
from fedsieve.common.data.dataset import Dataset, canonical
from fedsieve.common.errors import InputError
from fedsieve.common.settings import SchemaSettings

MAX_CLASSES = 1000
_PLAINLY_CLASSES = 20
# With so many different values, and so few rows for each, they are no list of classes.
_MANY, _VERY_MANY, _FEW_ROWS = 50, 200, 5


def classes_of(
    data: Dataset, labels: Iterable[str | int], settings: SchemaSettings, fewest: int
) -> list[str]:
    """Empty if the label is a number to predict."""
    names = sorted({canonical(str(name)) for name in labels}, key=naturally)
    is_told = settings.task == "classification" or settings.classes
    if settings.task == "regression" or (not is_told and _are_amounts(data, names)):
        return []
    if len(names) < fewest or (len(names) > MAX_CLASSES and not is_told):
        raise InputError(
            f"{data.source}: the labels take {len(names)} different values; a classifier "
            f"needs 2 to {MAX_CLASSES}. Is the right column the label? For more classes, set "
            "task = 'classification'."
        )
    return names


def naturally(name: str) -> tuple[int, str]:
    return (len(name) if name.isdigit() else 10**6), name


def _are_amounts(data: Dataset, names: list[str]) -> bool:
    amounts = list(filter(None, map(amount_of, names)))
    if len(names) <= 2 or len(amounts) < len(names):
        return False
    values, units = np.array([a.value for a in amounts]), {a.unit for a in amounts} - {""}
    if units:
        return len(units) == 1 and len(names) > _PLAINLY_CLASSES
    if (values % 1).any() or len(names) > MAX_CLASSES:
        return True
    if len(names) <= _PLAINLY_CLASSES or data.media or data.x.ndim > 2:
        return False
    counts = np.unique(data.require_labels(), return_counts=True)[1]
    is_unbroken = len(names) > 0.8 * np.ptp(values)
    is_spread = len(names) > (_MANY if np.median(counts) < _FEW_ROWS else _VERY_MANY)
    if is_spread and not is_unbroken:
        return True
    is_even = np.quantile(counts, 0.1) >= np.median(counts) / 3
    if not data.columns or (is_unbroken and is_even and values.min() in (0, 1)):
        return False
    raise InputError(
        f"{data.source}: the labels are {len(names)} whole numbers from {values.min():.0f} to "
        f"{values.max():.0f}. They could be amounts or the codes of classes: say which, with "
        "--task regression or --task classification."
    )

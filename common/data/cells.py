"""What a table's cell means: a number, a missing value, or text."""

import re

import numpy as np
from numpy.typing import NDArray

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null"})
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_DECORATED = re.compile(r"[-+−(]?\s*[$€£]?\s*-?\d[\d.,'\u2019\s]*\s*[%$€£)-]?")


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_numeral(cell: str) -> bool:
    """A number in any spelling, with digit groups or a currency sign, say."""
    return is_number(cell) or _DECORATED.fullmatch(cell) is not None


def to_numbers(cells: NDArray[np.str_]) -> NDArray[np.float64]:
    """Missing values become NaN, and text becomes infinity, which no schema accepts."""
    distinct, inverse = np.unique(cells, return_inverse=True)
    values = [
        float(cell) if is_number(cell) else np.nan if is_missing(cell) else np.inf
        for cell in distinct.tolist()
    ]
    return np.array(values, dtype=np.float64)[inverse]

"""Tells from a column's values what they are."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedsieve.common.data.amounts import amount_of
from fedsieve.common.data.cells import are_dates, is_blank, is_day_number, is_number, mostly
from fedsieve.common.data.dataset import Dataset
from fedsieve.common.errors import InputError
from fedsieve.common.settings import ColumnKind

log = logging.getLogger(__name__)

MAX_CATEGORIES = 1000
_FEW_VALUES, _SURVEYED = 20, 2000
# Fewer odd cells are mistakes in a column of numbers, and are named as such.
_ODD_ROWS, _ODD_SHARE = 5, 0.02
_ID_NAME = re.compile(r"(.*[_ -])?id|(user|item|movie|product|customer|account|patient|song)id")
_COUNTER_NAME = re.compile(
    r".*(id|index|(^|[_ .-])(no|nr|num|number|row|key))|idx|rownames|#|1|unnamed.*"
)
_POSTCODE_NAME = re.compile(r"(.*[_ -])?(zip|(zip|post|postal|pin)[_ -]?code|plz|cep|postleitzahl)")
_FEWEST_COUNTED = 50
_DATE_NAME = re.compile(r"(?<![a-z])(?<!to[_ -])(birth)?(date|datum|fecha|dob)(?![a-z])|_at$")
_TIME_NAME = re.compile(r"(?<![a-z])(time|day|week|month|year)s?(?![a-z])")


def kind_of(name: str, data: Dataset, *, takes_ids: bool) -> ColumnKind | None:
    """None for a column that only tells the rows apart."""
    present = data.present(name)
    many = len(present) > min(MAX_CATEGORIES, max(_FEW_VALUES, len(data) // 2))
    named_id = takes_ids and _ID_NAME.fullmatch(name) and len(present) > _FEW_VALUES
    if are_dates(present[:: 1 + len(present) // _SURVEYED]):
        return "date"
    if not named_id and _holds_numbers(name, data):
        return "number"
    if many and mostly(_is_prose, present):
        return "text"
    if not named_id and not many:
        return "category"
    if len(present) > 0.9 * len(data):
        return None
    return "id" if takes_ids else "category"


def unit_of(name: str, data: Dataset) -> str:
    """The one that most of a column's numbers are written with, which may be none."""
    units = Counter(found.unit for found in map(amount_of, _surveyed(name, data)) if found)
    return max(units, key=units.__getitem__, default="")


def kind_of_numbers(name: str, data: Dataset) -> ColumnKind | None:
    """What a column of numbers stands for. None for a row counter."""
    if _is_postcode(name, data):
        return "category"
    cells = _surveyed(name, data)
    if _DATE_NAME.search(name) and cells and all(map(is_day_number, cells)):
        return "date"
    return None if _counts_rows(name, data) else "number"


def _counts_rows(name: str, data: Dataset) -> bool:
    """Whether a column of numbers is a row counter. In a sorted file, it would tell the label."""
    if _DATE_NAME.search(name) or _TIME_NAME.search(name):
        return False
    if not all(cell.removesuffix(".0").isdecimal() for cell in _surveyed(name, data)):
        return False
    cells = data.column(name).values
    if len(cells) < max(len(data), _FEW_VALUES) or not all(map(is_number, cells)):
        return False
    numbers = np.array(cells, dtype=float)
    in_file = len(data.values[data.columns.index(name)])
    is_unbroken = np.ptp(numbers) < 1.5 * in_file and len(data) >= _FEWEST_COUNTED
    # With no header, the first column is named 1 too, so its values must also be in order.
    is_named = _COUNTER_NAME.fullmatch(name) and (name != "1" or (np.diff(numbers) > 0).all())
    return bool(is_unbroken or is_named)


def _is_postcode(name: str, data: Dataset) -> bool:
    """Whether a column of numbers holds codes, by its name or by their leading zeros."""
    cells = _surveyed(name, data)
    is_padded = len(set(map(len, cells))) == 1 and any(re.fullmatch(r"0\d{4,}", c) for c in cells)
    return bool(_POSTCODE_NAME.fullmatch(name)) or (is_padded and all(map(str.isdigit, cells)))


def _holds_numbers(name: str, data: Dataset) -> bool:
    cells, unit = _surveyed(name, data), unit_of(name, data)
    amounts = dict(zip(cells, map(amount_of, cells), strict=True))
    odd = [c for c in cells if not (found := amounts[c]) or found.unit not in ("", unit)]
    if 2 * sum(found is None for found in amounts.values()) > len(amounts):
        return False
    if len(odd) < max(_ODD_ROWS, _ODD_SHARE * len(cells)):
        return len(amounts) > 1 or len(amounts) == len(data.present(name))
    units = {found.unit for found in amounts.values() if found} - {""}
    is_measure = unit and not all(len(u) == 1 and u.isalpha() for u in units)
    if is_measure and 1 < len(units) <= 3 and len(amounts) > _FEW_VALUES:
        raise InputError(
            f"{data.source}: the column {name!r} mixes the units {' and '.join(sorted(units))}. "
            "Convert it to one, or give it another kind in [columns]."
        )
    log.info("The column %r has values such as %r, so it is not read as numbers", name, odd[0][:40])
    return False


def _surveyed(name: str, data: Dataset) -> Sequence[str]:
    cells = data[:: 1 + len(data) // _SURVEYED].texts(name).to_pylist()
    return [cell for cell in cells if not is_blank(cell)] or data.present(name)[:_SURVEYED]


def _is_prose(cell: str) -> bool:
    """Three words, or in Chinese, Japanese or Thai, more characters than a name has."""
    return cell.count(" ") >= 2 or len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", cell)) > 4

"""Numbers as people write them: with digit groups, decimal commas, currencies and units."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsieve.common.data.cells import Unclear, is_blank, is_number, mostly, some_of

# Python and Arrow both read these patterns, so they name no Unicode class.
_SYMBOL = "[$¢-¥֏؋৳฿៛₠-⃀]"
_CURRENCY = (
    rf"[A-Z]{{0,2}}{_SYMBOL}|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|BRL|MXN|ZAR|SEK|NOK|DKK|PLN|CZK"
    r"|HUF|RUB|TRY|KRW|SGD|HKD|AED|SAR|NGN|KES|Rs\.?|Rp|RM|kr\.?|zł"
)
_BEFORE = rf"\(?[-+]? ?(?:(?:{_CURRENCY}) ?)?\(?-?"
_DIGITS = r"(?:[0-9][0-9.,'’ ]*[0-9]|[.,]?[0-9]+)"
_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_UNIT = r"[^\x00-#&-@\[-`{-~][^\x00-#&-\-:-@\[-`{-~]{0,15}"
_AFTER = rf"{_EXPONENT} ?(?:{_UNIT})?[)-]?"
_WRITTEN = rf"^(?P<before>{_BEFORE})(?P<digits>{_DIGITS})(?P<after>{_AFTER})$"
_NUMERAL = re.compile(rf"{_BEFORE}{_DIGITS}{_EXPONENT} ?(?:%|{_CURRENCY})?[)-]?", re.IGNORECASE)
_PLAIN = re.compile(
    rf"({_BEFORE})((?:[0-9]*\.)?[0-9]+{_EXPONENT}) ?({_UNIT})?([)-]?)",
)
_GROUPING = {".": ",'’ ", ",": ".'’ "}
_NOT_PLAIN = r"[^0-9.eE+?-]|\..*\."
_ORDINALS = ("st", "nd", "rd", "th")
# Where these lead, 1,234 is over a thousand.
_WITH_POINTS = r"^\(?-?[$£¥₹]"
_TO_ASCII = {0x66A: "%", 0x66B: ".", 0x66C: ","} | {
    code: str(unicodedata.decimal(chr(code)))
    for code in range(128, 0x2000)
    if chr(code).isdecimal()
}


class Amount(NamedTuple):
    value: float
    unit: str


def amount_of(cell: str) -> Amount | None:
    """For a number with a decimal point and no digit groups. A percentage gives its fraction."""
    if is_number(cell):
        return Amount(float(cell), "")
    if not (found := _PLAIN.fullmatch(cell)) or (found[3] or "").casefold() in _ORDINALS:
        return None
    before, digits, unit, last = found.groups("")
    if ("(" in before) != (last == ")"):
        return None
    unit = (before.strip("(+- ") + unit).casefold().rstrip(".")
    value = float(digits) * (-1 if "-" in before or last else 1)
    return Amount(
        value / 100 if unit == "%" else value, unit.removesuffix("s") if len(unit) > 2 else unit
    )


def is_numeral(cell: str) -> bool:
    """A number in any spelling, with digit groups or a currency, but with no other unit."""
    return is_number(cell) or _NUMERAL.fullmatch(cell.translate(_TO_ASCII)) is not None


def decimal_marks(values: Any) -> set[str] | None:
    """Those that a column's different values show to be in use. None if they are not numbers."""
    some = [cell.translate(_TO_ASCII) for cell in some_of(values) if not is_blank(cell)]
    if not some or not mostly(lambda cell: bool(re.match(_WRITTEN, cell)), some):
        return None
    if not _has(values, _NOT_PLAIN).any():  # the usual case, and far quicker
        return (
            {"."} if _has(values, r"^-?0?\.|[0-9]{4}\.|\.([0-9]{1,2}|[0-9]{4,})$").any() else set()
        )
    digits = _parts(values)[1]
    by_point, by_comma = (_has(digits, _valid_with(mark)) for mark in ".,")
    return {
        mark
        for mark, own in zip(".,", (by_point > by_comma, by_comma > by_point), strict=True)
        if own.any()
    }


def with_points(values: Any, mark: str | None, *, points_are_usual: bool) -> Any:
    """With decimal points and no digit groups. `mark` says how to read 1,234 and 1.234."""
    if (mark == "." or (points_are_usual and not mark)) and not _has(values, _NOT_PLAIN).any():
        return values
    before, digits, after = _parts(values)
    by_point, by_comma = (_has(digits, _valid_with(mark)) for mark in ".,")
    if mark == ",":
        by_point &= ~by_comma
    elif not mark:
        is_unclear = by_point & by_comma & _has(digits, "," if points_are_usual else "[.,]")
        for index in np.flatnonzero(is_unclear & ~_has(values, _WITH_POINTS))[:1]:
            raise Unclear(
                values[index].as_py(),
                'has a mark that could mean decimals or thousands: set `decimal` to "." or ","',
            )
    pointed, commaed = (
        pc.replace_substring_regex(digits, f"[{_GROUPING[mark]}]", "") for mark in ".,"
    )
    plain = pc.if_else(by_point, pointed, pc.replace_substring(commaed, ",", "."))
    return pc.if_else(
        by_point | by_comma, pc.binary_join_element_wise(before, plain, after, ""), values
    )


def _valid_with(mark: str) -> str:
    """Groups have three digits, but in India two."""
    group = f"[{_GROUPING[mark]}]"
    grouped = rf"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}}"
    return rf"^(?:[0-9]*|{grouped})(?:\{mark}[0-9]+)?$"


def _parts(values: Any) -> list[Any]:
    """What comes before the digits, they, and what follows. All are null for what is no number."""
    if _has(values, "[\u0660-\u1fff]").any():
        values = pa.array((cell.translate(_TO_ASCII) for cell in values.to_pylist()), pa.string())
    return list(pc.extract_regex(values, _WRITTEN).flatten())


def _has(values: Any, pattern: str) -> np.ndarray[Any, np.dtype[np.bool_]]:
    return np.array(pc.match_substring_regex(values, pattern).fill_null(False))


def respellings(cell: str) -> set[str]:
    """What reading may make of a value such as `1,5 l`, which a stored schema names as written."""
    if not re.search("[0-9][.,'’ ][0-9]", cell):
        return set()
    readings = (with_points(pa.array([cell]), mark, points_are_usual=False) for mark in ".,")
    return {values[0].as_py() for values in readings}

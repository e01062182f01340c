"""What a table's cell means: a number, a date, a missing value, or text."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null"})
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_DECORATED = re.compile(r"[-+−(]?\s*[$€£]?\s*-?\d[\d.,'\u2019\s]*\s*[%$€£)-]?")

_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_COMMA_GROUP = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_DIGIT_GROUP = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_WHOLE = re.compile(r"[+-]?\d+")

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?|\d\d?[ -]{_MONTH}[ -]\d\d(\d\d)?"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ T]\d\d?:\d\d.*)?",
    re.IGNORECASE | re.ASCII,
)
_DAY_OR_MONTH_FIRST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]")


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_numeral(cell: str) -> bool:
    """A number in any spelling, with digit groups or a currency sign, say."""
    return is_number(cell) or _DECORATED.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def mostly(test: Callable[[str], bool], values: Sequence[str]) -> bool:
    """Of some hundreds of them, spread evenly."""
    some = values[:: max(1, len(values) // 500)]
    return 2 * sum(map(test, some)) >= len(some)


class Unclear(ValueError):
    """A cell that cannot be read, or can in two ways."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(f"{cell!r} {problem}")
        self.cell = cell


def respelled(
    values: Sequence[str], separator: str, day_first: bool | None, dates: bool
) -> Sequence[str]:
    """A column's numbers with decimal points, or its dates in ISO form: files spell them apart."""
    present = [cell for cell in values if not is_missing(cell)]
    if dates and present and mostly(is_date, present):
        read = partial(
            _iso_date, day_first=_is_day_first(present) if day_first is None else day_first
        )
        return [cell if is_missing(cell) else read(cell) for cell in values]

    def all_marked(pattern: re.Pattern[str]) -> bool:
        return all(pattern.fullmatch(cell) or _WHOLE.fullmatch(cell) for cell in present)

    if (marked := next((cell for cell in present if not _WHOLE.fullmatch(cell)), None)) is None:
        return values
    # Semicolons are the sign of a locale in which a point groups digits.
    if all_marked(_DIGIT_GROUP if separator == ";" else _COMMA_GROUP):
        raise Unclear(
            marked,
            "has a mark that could mean decimals or thousands. Save the file with commas between "
            "cells, decimal points and no digit groups.",
        )
    return [cell.replace(",", ".") for cell in values] if all_marked(_DECIMAL_COMMA) else values


def _is_day_first(dates: Sequence[str]) -> bool:
    matches = [found for found in map(_DAY_OR_MONTH_FIRST.match, dates) if found]
    day, month = ([found.string for found in matches if int(found[i]) > 12] for i in (1, 2))
    if day and month:
        raise Unclear(month[0], f"has the month first, but {day[0]!r} has the day first")
    if matches and not day and not month:
        raise Unclear(
            matches[0].string,
            "could have the day or the month first: set day_first to true or false",
        )
    return bool(day)


def _iso_date(cell: str, day_first: bool) -> str:
    from dateutil.parser import parse

    try:
        if not is_date(cell):
            raise ValueError(cell)
        if cell[4] == "-" and cell[7:8] == "-" and cell[9:10].isdigit() and cell[-1].isdigit():
            moment = datetime.fromisoformat(cell)  # the usual case, and far quicker
        else:
            moment = parse(cell, dayfirst=day_first and not cell[:4].isdigit())
    except (ValueError, OverflowError):
        raise Unclear(cell, "is not a date, as the rest of its column is") from None
    return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None).isoformat()

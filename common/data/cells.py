"""What a table's cell means: a plain number, a date, or a missing value."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null"})
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_NUMBER = re.compile(NUMBER)
_PLACEHOLDER = re.compile(
    r"[-\u2010-\u2015._]+|#[a-z/0]+[!?]|none|nat|n\.a\.?|missing|unknown|<na>|\\n", re.IGNORECASE
)
_SOME = 500
# From 1910 to 2099. A smaller number may be a year, or a day of the month.
_FIRST_DAY, _LAST_DAY = 3654, 73_050

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?|\d\d?[ -]{_MONTH}[ -]\d\d(\d\d)?"
    rf"|{_MONTH} \d\d?,? \d{{4}})([ T]\d\d?:\d\d.*)?",
    re.IGNORECASE | re.ASCII,
)
_DAY_OR_MONTH_FIRST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]")


def is_missing(cell: str) -> bool:
    return cell.casefold() in MISSING


def is_blank(cell: str) -> bool:
    """Missing, in a column of numbers or dates. Elsewhere, `-` or `none` may be a value."""
    return is_missing(cell) or _PLACEHOLDER.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def is_day_number(cell: str) -> bool:
    """As a spreadsheet holds a date: the days since the end of 1899."""
    return is_number(cell) and _FIRST_DAY <= float(cell) <= _LAST_DAY


def mostly(test: Callable[[str], bool], values: Sequence[str]) -> bool:
    """Of some hundreds of them, spread evenly."""
    some = values[:: max(1, len(values) // _SOME)]
    return 2 * sum(map(test, some)) >= len(some)


def some_of(values: Any) -> list[str]:
    """Some hundreds of an Arrow array's, spread evenly."""
    return list(values[:: max(1, len(values) // _SOME)].to_pylist())


class Unclear(ValueError):
    """A cell that cannot be read, or can in two ways."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(f"{cell!r} {problem}")
        self.cell = cell


def are_dates(values: Sequence[str]) -> bool:
    present = [cell for cell in values if not is_blank(cell)]
    return bool(present) and mostly(is_date, present)


def iso_dates(values: Sequence[str], day_first: bool | None) -> list[str]:
    if day_first is None:
        day_first = _is_day_first(values)
    return [cell if is_blank(cell) else _iso_date(cell, day_first) for cell in values]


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
        moment = None
        with suppress(ValueError):
            moment = datetime.fromisoformat(cell)  # the usual case, and far quicker
        moment = moment or parse(cell, dayfirst=day_first and not cell[:4].isdigit())
    except (ValueError, OverflowError):
        raise Unclear(cell, "is not a date, as the rest of its column is") from None
    return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None).isoformat()

"""The kinds of column that a table may have, and the features that each becomes."""

import re
import time
import zlib
from collections.abc import Callable
from datetime import datetime
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from fedsieve.common.data.amounts import amount_of, respellings
from fedsieve.common.data.cells import NUMBER, is_blank, is_day_number, is_missing, is_number
from fedsieve.common.data.dataset import Cells, Dataset, canonical
from fedsieve.common.data.kinds import unit_of
from fedsieve.common.errors import InputError
from fedsieve.common.settings import ColumnKind

_WORD_BUCKETS, _PAIR_BUCKETS = 2**12, 2**14
# Shorter texts, such as messages, gain nothing from pairs of words.
_LONG_TEXT, _SURVEYED = 30, 500
# The server has seen only some of the ids, so leave room for the rest to fall apart.
_ROOM_PER_ID, _ID_BUCKETS = 16, (2**14, 2**18)
_WORD = re.compile(r"\w+|[^\w\s]")
# Chinese and Japanese have no spaces, so each of their characters stands for a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_PIECE = re.compile(rf"\d+|[^\W\d{_UNSPACED}]+|\S")
DAYS_IN_PERIODS = np.array([365.2425, 7, 1])
# A two-digit year is read as within 50 years of today. Dates near both ends have wrapped round.
_TURN, _NEAR_THE_TURN, _DAYS_IN_CENTURY = 50, 44, 36_525
_DAY_NUMBER_OF_1970 = 25_569
_BIRTH = re.compile(r"birth|born|\bdob\b|geburt|geboorte|naissance|nacimiento|nasc")


class Column(BaseModel, frozen=True):
    name: str
    kind: ColumnKind = "number"
    categories: list[str] = []
    buckets: int = 0
    """Words, ids and the categories that are not named are hashed to this many."""
    splits_words: bool = False
    """Whether a word such as 150p is cut into its digits and its letters."""
    pairs_words: bool = False
    """Whether each two neighbouring words are a feature too."""
    unit: str = ""
    """What its numbers are written with, such as kg or $."""
    is_past: bool = False
    """Whether its dates, such as births, are all past. A two-digit year may have put one ahead."""
    knots: list[float] = []
    """For a number or a date: where the model `tabular` may bend."""
    is_discrete: bool = False
    """Whether most rows share their number with many others, as with ages or set fees."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """It had two kinds, told apart by their categories."""
        return {"kind": "category"} | values if values.get("categories") else values

    @classmethod
    def fit(cls, name: str, data: Dataset, kind: ColumnKind) -> Self:
        if kind == "category":
            categories = sorted(set(map(canonical, data.present(name))))
            return cls(name=name, kind=kind, categories=categories)
        if kind == "id":
            room = 1 << (_ROOM_PER_ID * len(data.present(name))).bit_length()
            return cls(name=name, kind=kind, buckets=int(np.clip(room, *_ID_BUCKETS)))
        if kind == "text":
            return cls(name=name, kind=kind, buckets=_WORD_BUCKETS, splits_words=True)
        return cls(name=name, kind=kind, unit=unit_of(name, data) if kind == "number" else "")

    def refined(self, data: Dataset) -> Self:
        """With what only a closer look at its values shows."""
        if self.kind == "date":
            ahead = (self.encode(data, str)[:, 0] - _today()) / DAYS_IN_PERIODS[0]
            wraps = (ahead < -_NEAR_THE_TURN).any() and (ahead > _NEAR_THE_TURN).any()
            wraps &= not (np.abs(ahead) > _TURN + 1).any()
            return self.model_copy(update={"is_past": bool(wraps or _BIRTH.search(self.name))})
        texts = (
            data[:: 1 + len(data) // _SURVEYED].present(self.name) if self.kind == "text" else []
        )
        if not texts or np.median([len(_PIECE.findall(text)) for text in texts]) <= _LONG_TEXT:
            return self
        return self.model_copy(update={"pairs_words": True, "buckets": _PAIR_BUCKETS})

    @property
    def width(self) -> int:
        if self.kind in ("category", "text"):
            return len(self.categories) + self.buckets
        return 7 if self.kind == "date" else 1

    @property
    def scaled(self) -> list[bool]:
        """For each feature. A hashed one is not: its mean would tell which buckets are used."""
        plain = len(self.categories) if self.buckets else self.width
        return [True] * plain + [False] * (self.width - plain)

    def encode(self, data: Dataset, spell_id: Callable[[str], str]) -> NDArray[np.float64]:
        """(samples, width). A missing number or date is NaN. Text's many flags are float32."""
        if self.kind == "number":
            return self._numbers(data)[:, None]
        cells = data.column(self.name)

        def each(parse: Callable[[str], Any], missing: Any) -> list[Any]:
            return [missing if is_missing(cell) else parse(cell) for cell in cells.values]

        if self.kind == "id":
            return cells.spread(
                each(lambda cell: 1 + _hash(spell_id(cell)) % (self.buckets - 1), 0.0)
            )[:, None]
        if self.kind == "date":
            days = self._parsed(data, cells, _days, "a date")[:, None]
            days[self.is_past & (days > _today() + DAYS_IN_PERIODS[0])] -= _DAYS_IN_CENTURY
            angles = 2 * np.pi * days / DAYS_IN_PERIODS
            return np.hstack([days, np.sin(angles).round(6), np.cos(angles).round(6)])
        if self.kind == "text":
            return self._flags(cells, each(self._words, []))
        place = {name: [index] for index, name in enumerate(self.categories)}
        place = {other: place[name] for name in place for other in respellings(name)} | place

        def category(cell: str) -> list[int]:
            return place.get(value := canonical(cell)) or self._shared_bucket(value)

        return self._flags(cells, each(category, []))

    def _numbers(self, data: Dataset) -> NDArray[np.float64]:
        texts = data.texts(self.name)
        is_plain = np.array(pc.match_substring_regex(texts, f"^{NUMBER}$"))
        numbers = np.full(len(data), np.nan)
        numbers[is_plain] = pc.ascii_ltrim(texts.filter(is_plain), "+").cast(pa.float64())
        is_other = ~np.isfinite(numbers)
        if pc.any(pc.ends_with(texts, "%")).as_py():  # then a bare 12 could be 12% or 1200%
            is_other |= np.abs(numbers) > 1
        if is_other.any():
            others, wanted = data[is_other], f"a number in {self.unit}" if self.unit else "a number"
            numbers[is_other] = self._parsed(others, others.column(self.name), self._amount, wanted)
        return numbers

    def _amount(self, cell: str) -> float:
        """A currency or % may be a workbook's formatting, which the schema's file lacked."""
        value, unit = amount_of(cell) or (np.nan, "")
        is_format = not self.unit and not unit[-1:].isalnum()
        if is_number(cell) or not np.isfinite(value) or not (unit in ("", self.unit) or is_format):
            raise ValueError(cell)
        return value

    def _parsed(
        self, data: Dataset, cells: Cells, parse: Callable[[str], float], wanted: str
    ) -> NDArray[np.float64]:
        values = []
        for index, cell in enumerate(cells.values):
            try:
                values.append(np.nan if is_blank(cell) else parse(cell))
            except ValueError:
                raise InputError(
                    f"{data.place(cells.first(index))}: {cell[:80]!r} in column {self.name!r} is "
                    f"not {wanted}. Correct it, or list the column in `ignore` or [columns]."
                ) from None
        return cells.spread(values)

    def _shared_bucket(self, value: str) -> list[int]:
        return [len(self.categories) + _hash(value) % self.buckets] if self.buckets else []

    def _flags(self, cells: Cells, chosen: list[list[int]]) -> NDArray[Any]:
        flags = np.zeros((len(chosen), self.width), dtype=bool)
        rows = np.repeat(np.arange(len(chosen)), list(map(len, chosen)))
        flags[rows, np.array([place for places in chosen for place in places], dtype=int)] = 1
        return cells.spread(flags).astype(np.float32 if self.kind == "text" else np.float64)

    def _words(self, text: str) -> list[int]:
        """A number counts by its length, since one such as a telephone's rarely comes twice."""
        words = (_PIECE if self.splits_words else _WORD).findall(text.casefold())
        words = [f"{len(word)} digits" if word.isdigit() else word for word in words]
        pairs = map(" ".join, pairwise(words)) if self.pairs_words else ()
        return [_hash(term) % self.buckets for term in (*words, *pairs)]


def _days(cell: str) -> float:
    if is_day_number(cell):
        return float(cell) - _DAY_NUMBER_OF_1970
    return (datetime.fromisoformat(cell) - datetime(1970, 1, 1)).total_seconds() / 86_400


def _today() -> float:
    return time.time() // 86_400


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))

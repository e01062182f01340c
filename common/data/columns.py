"""The kinds of column that a table may have, and the features that each becomes."""

import logging
import re
import zlib
from collections.abc import Callable
from datetime import datetime
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from fedsieve.common.data.cells import is_date, is_missing, is_number, is_numeral, mostly
from fedsieve.common.data.dataset import Cells, Dataset, canonical
from fedsieve.common.errors import InputError
from fedsieve.common.settings import ColumnKind

log = logging.getLogger(__name__)

MAX_CATEGORIES = 1000
_WORD_BUCKETS = 2**12
# The server has seen only some of the ids, so leave room for the rest to fall apart.
_ROOM_PER_ID, _ID_BUCKETS = 16, (2**14, 2**18)
_ID_NAME = re.compile(r"(.*[_ -])?id|(user|item|movie|product|customer|account|patient|song)id")
_WORD = re.compile(r"\w+|[^\w\s]")
# Chinese and Japanese have no spaces, so each of their characters stands for a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_PIECE = re.compile(rf"\d+|[^\W\d{_UNSPACED}]+|\S")
_DAYS_IN_PERIODS = np.array([365.2425, 7, 1])


class Column(BaseModel, frozen=True):
    name: str
    kind: ColumnKind = "number"
    categories: list[str] = []
    buckets: int = 0
    """Words, ids and the categories that are not named are hashed to this many."""
    splits_words: bool = False
    """Whether a word such as 150p is cut into its digits and its letters."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """It had two kinds, told apart by their categories."""
        return {"kind": "category"} | values if values.get("categories") else values

    @classmethod
    def fit(cls, name: str, data: Dataset, kind: ColumnKind | None, ids: bool) -> Self | None:
        """None for a column that only tells the rows apart. `ids`: whether the model takes them."""
        present = data.present(name)
        many = len(present) > min(MAX_CATEGORIES, max(20, len(data) // 2))
        if kind is None:
            named_id = ids and _ID_NAME.fullmatch(name) and len(present) > 20
            if present and mostly(is_date, present):
                kind = "date"
            elif not named_id and mostly(is_numeral, present):
                kind = "number"
            elif many and mostly(lambda cell: cell.count(" ") >= 2, present):
                kind = "text"
            elif not named_id and not many:
                kind = "category"
            elif len(present) > 0.9 * len(data):
                log.info("The column %r only tells the rows apart, so it is not a feature", name)
                return None
            else:
                kind = "id" if ids else "category"
        if kind == "category":
            return cls(name=name, kind=kind, categories=sorted(set(map(canonical, present))))
        room = int(np.clip(1 << (_ROOM_PER_ID * len(present)).bit_length(), *_ID_BUCKETS))
        buckets = {"text": _WORD_BUCKETS, "id": room}.get(kind, 0)
        return cls(name=name, kind=kind, buckets=buckets, splits_words=kind == "text")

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
        """(samples, width). A missing number or date is NaN."""
        cells = data.column(self.name)

        def each(parse: Callable[[str], Any], missing: Any) -> list[Any]:
            values = []
            for index, cell in enumerate(cells.values):
                try:
                    values.append(missing if is_missing(cell) else parse(cell))
                except ValueError:
                    wanted = "date" if self.kind == "date" else "plain number, such as 1234.5"
                    raise InputError(
                        f"{data.place(cells.first(index))}: {cell[:80]!r} in column "
                        f"{self.name!r} is not a {wanted}"
                    ) from None
            return values

        if self.kind == "number":
            return cells.spread(each(_number, np.nan))[:, None]
        if self.kind == "id":
            return cells.spread(
                each(lambda cell: 1 + _hash(spell_id(cell)) % (self.buckets - 1), 0.0)
            )[:, None]
        if self.kind == "date":
            days = cells.spread(each(_days, np.nan))[:, None]
            angles = 2 * np.pi * days / _DAYS_IN_PERIODS
            return np.hstack([days, np.sin(angles).round(6), np.cos(angles).round(6)])
        if self.kind == "text":
            return self._flags(cells, each(self._words, []))
        place = {name: [index] for index, name in enumerate(self.categories)}

        def category(cell: str) -> list[int]:
            return place.get(value := canonical(cell)) or self._shared_bucket(value)

        return self._flags(cells, each(category, []))

    def _shared_bucket(self, value: str) -> list[int]:
        return [len(self.categories) + _hash(value) % self.buckets] if self.buckets else []

    def _flags(self, cells: Cells, chosen: list[list[int]]) -> NDArray[np.float64]:
        flags = np.zeros((len(chosen), self.width))
        rows = np.repeat(np.arange(len(chosen)), list(map(len, chosen)))
        flags[rows, np.array([place for places in chosen for place in places], dtype=int)] = 1
        return cells.spread(flags)

    def _words(self, text: str) -> list[int]:
        """A number counts by its length, since one such as a telephone's rarely comes twice."""
        words = (_PIECE if self.splits_words else _WORD).findall(text.casefold())
        return [_hash(f"{len(w)} digits" if w.isdigit() else w) % self.buckets for w in words]


def _number(cell: str) -> float:
    if not is_number(cell) or not np.isfinite(value := float(cell)):
        raise ValueError(cell)
    return value


def _days(cell: str) -> float:
    return (datetime.fromisoformat(cell) - datetime(1970, 1, 1)).total_seconds() / 86_400


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))

"""What calamine does not tell of an .ods file: its merged cells, and how far its cells reach."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

Range = tuple[tuple[int, int], tuple[int, int]]
"""The row and column of its first cell and of its last, from 0."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


@dataclass
class Extent:
    merged: list[Range] = field(default_factory=list)
    cells: int = 0
    rows: int = 0
    columns: int = 0


def extents_of(content: bytes) -> dict[str, Extent]:
    """Each sheet's, from the file's content.xml."""
    try:
        sheets = ElementTree.fromstring(content).iter(f"{_TABLE}table")
    except ElementTree.ParseError as error:
        raise ValueError(error) from error
    return {sheet.get(f"{_TABLE}name", ""): _extent(sheet) for sheet in sheets}


def _extent(sheet: ElementTree.Element) -> Extent:
    extent = Extent()
    for top, bottom, row in _placed(sheet.iter(f"{_TABLE}table-row"), "rows"):
        for left, right, cell in _placed(iter(row), "columns"):
            if len(cell):
                extent.cells += 1
                extent.rows, extent.columns = bottom, max(extent.columns, right)
            if (down := _count(cell, "rows-spanned")) > 1:
                last = top + down - 1, left + _count(cell, "columns-spanned") - 1
                extent.merged.append(((top, left), last))
    return extent


def _placed(
    elements: Iterator[ElementTree.Element], axis: str
) -> Iterator[tuple[int, int, ElementTree.Element]]:
    """One element may stand for many that are alike."""
    start = 0
    for element in elements:
        yield start, (start := start + _count(element, f"{axis}-repeated")), element


def _count(element: ElementTree.Element, name: str) -> int:
    return max(1, int(element.get(f"{_TABLE}number-{name}", 1)))

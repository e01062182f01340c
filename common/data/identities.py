"""Values and columns that say who a row is about."""

import re
from collections.abc import Sequence

from fedsieve.common.data.cells import is_date, is_number, mostly

_EMAIL = re.compile(r"[^\s@]@[^\s@.]+\.\w")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# A digest, an IP address, or the run of digits in a telephone, account or insurance number.
_CODE = re.compile(r"\b[0-9a-f]{24,}\b|\b\d{1,3}(\.\d{1,3}){3}\b|(\d[ ()./-]{0,2}){8}\d", re.I)
_PERSONAL_NAME = re.compile(r"[^\W\d_][^\W\d_]*[.,]?([ '-][^\W\d_]+\.?){1,3}")
_RANGE = re.compile(r"\D*[\d.]*(00|01|[05]) ?- ?[\d.]*(00|99)\D*")
_PERSON = (
    "user|patient|person|customer|client|member|participant|student|employee|applicant|borrower"
    "|subscriber|account|(card|policy|account)? ?holder|owner|author|driver|contact|who"
)
_NUMBERED = re.compile(rf"({_PERSON}|subject) ?(id|no|nr|num|number|code|key|ref|uuid)|mrn")
_HEADING = re.compile(
    rf"{_PERSON}|(({_PERSON}) ?)?((first|last|full|given|family|middle|maiden|sur|fore|nick)? ?name"
    r"|login|(e ?mail|ip|home|street|postal)? ?address|e ?mail|ssn|iban"
    r"|(phone|telephone|mobile|passport|card|social security|national id|nhs) ?(no|number)?)"
)
_LONG_NUMBER = re.compile(r"\+?\d{7,}(\.0)?")
# Fewer values under such a heading are kinds of person, such as new and returning customers.
_MIN_PEOPLE, _MIN_NAMES = 10, 50


def is_identifying(cell: str) -> bool:
    if _EMAIL.search(cell) or _UUID.search(cell):
        return True
    is_amount = is_number(cell) or is_date(cell) or _RANGE.fullmatch(cell)
    return bool(_CODE.search(cell)) and not is_amount


def names_people(heading: str, values: Sequence[str]) -> bool:
    """Whether a column with these different values looks like a person's identity."""
    if values and mostly(lambda cell: cell.count(" ") < 6 and is_identifying(cell), values):
        return True
    heading = re.sub(r"[_.-]", " ", heading)
    if _NUMBERED.fullmatch(heading):
        return len(values) > _MIN_PEOPLE
    if _HEADING.fullmatch(heading):  # short numbers under `login` or `mobile` count something
        is_count = mostly(lambda c: is_number(c) and not _LONG_NUMBER.fullmatch(c), values)
        return len(values) > _MIN_PEOPLE and not is_count
    return len(values) > _MIN_NAMES and _are_personal_names(values)


def _are_personal_names(values: Sequence[str]) -> bool:
    """Unlike the names of places and trades, they share their first words and their last."""
    if not mostly(lambda cell: bool(_PERSONAL_NAME.fullmatch(cell)) and cell.istitle(), values):
        return False
    words = [cell.split() for cell in values]
    return all(len({name[end] for name in words}) < 0.8 * len(values) for end in (0, -1))


def exact_id(cell: str) -> str:
    """An id as it is written, so `aB3x` is not `Ab3X` and `007` is not `7`.

    But a spreadsheet's `7.0` is `7`, and e-mail addresses and UUIDs have no letter case.
    """
    if _EMAIL.search(cell) or _UUID.fullmatch(cell):
        return cell.casefold()
    return cell[:-2] if re.fullmatch(r"-?\d+\.0", cell) else cell

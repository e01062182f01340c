"""What the ServerApp and the ClientApp say to each other, on any Flower Grid."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import SType
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from fedsieve.common.protocol.weights import Layout
from fedsieve.common.storage.files import Arrays, Note
from fedsieve.common.transport.buffers import gathered

TRAIN = "train"
SURVEY = "query.survey"
JOIN = "query.join"
REVISE = "query.revise"
VALIDATE = "query.validate"
CALIBRATE = "query.calibrate"
ASSESS = "query.assess"
RELEASE = "query.release"
CHECKPOINT = "query.checkpoint"

# Error codes, above Flower's own.
MISMATCH = 100
NOT_READY = 101
LACKS_FROZEN = 102

MAX_FOLD_MODELS = 32

RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]  # it names a folder at the client

Setback = Literal["suspect", "rejected", "late"]
"""Why a client's last gradient was not used. The next `train` message tells it, under `NOTICE`."""
NOTICE = "notice"
LOSS_KEY = "train-loss"
"""In a reply's metrics: the mean loss of the client's batch."""
RUN_KEY = "fedsieve-run"
"""Names the run, in the config that an app's own Strategy sends."""
FOLD_KEY = "fedsieve-fold"
"""Likewise for a fold model: its number and how many folds a repeat has, as JSON."""


Packed = Mapping[str, NDArray[Any] | list[NDArray[Any]]]
"""A list stands for one flat vector of all its pieces."""


def pack(note: BaseModel | None = None, arrays: Packed | None = None) -> RecordDict:
    content = RecordDict()
    if note is not None:
        content["note"] = ConfigRecord({"json": note.model_dump_json()})
    if arrays is not None:
        content["arrays"] = record_of(arrays)
    return content


def record_of(arrays: Packed) -> ArrayRecord:
    """What Flower would make of them, with one copy of the bytes in place of its three."""
    record = {}
    for name, array in arrays.items():
        pieces = array if isinstance(array, list) else [array]
        shape = (sum(piece.size for piece in pieces),) if isinstance(array, list) else array.shape
        views = [memoryview(_header(pieces[0].dtype, shape))]
        views += (np.ravel(piece).view(np.uint8).data for piece in pieces)
        data = gathered(views, sum(map(len, views)))
        record[name] = Array(pieces[0].dtype.name, shape, SType.NUMPY, data)
    return ArrayRecord(record)


@lru_cache(maxsize=1024)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    stream, fields = io.BytesIO(), {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


def note_of(message: Message, kind: type[Note]) -> Note:
    record = message.content.get("note")
    text = record.get("json") if isinstance(record, ConfigRecord) else None
    if not isinstance(text, str):
        raise ValueError("the message has no note")
    return kind.model_validate_json(text)


def arrays_of(content: RecordDict, layout: Layout | None = None) -> Arrays:
    """Read-only views of the arrays. Raises ValueError if they differ from `layout`."""
    record = content.get("arrays")
    if not isinstance(record, ArrayRecord):
        raise ValueError("wrong keys: no ArrayRecord named 'arrays'")
    if layout is not None and set(record) != set(layout):
        raise ValueError(f"wrong keys: expected {sorted(layout)}, got {sorted(record)[:5]}")
    arrays = {name: view_of(array) for name, array in record.items()}
    for name, (dtype, shape) in (layout or {}).items():
        if arrays[name].dtype != dtype:
            raise ValueError(f"wrong type: {name} is {arrays[name].dtype}, expected {dtype}")
        if arrays[name].shape != shape:
            raise ValueError(f"wrong shape: {name} is {arrays[name].shape}, expected {shape}")
    return arrays


def view_of(array: Array) -> NDArray[Any]:
    """Unlike `Array.numpy`, this allocates nothing on the word of a header that may lie."""
    start = 10 + int.from_bytes(array.data[8:10], "little")
    shape, fortran_order, dtype = _parse_header(array.data[:start])
    if dtype.kind not in "biuf":
        raise ValueError(f"wrong type: {dtype} is not numeric")
    if math.prod(shape) * dtype.itemsize != len(array.data) - start:
        raise ValueError("wrong shape: the data does not fill the shape it claims")
    values = np.frombuffer(array.data, dtype, offset=start)
    return values.reshape(shape, order="F" if fortran_order else "C")


@lru_cache(maxsize=64)  # parsing costs more than a small model's gradient, and headers repeat
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = io.BytesIO(header)
    try:
        np.lib.format.read_magic(stream)
        return np.lib.format.read_array_header_1_0(stream)
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        raise ValueError("wrong type: not a NumPy array") from error

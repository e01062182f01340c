"""Stored files: written whole or not at all, versioned, and checked when read."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedsieve.common.errors import InputError, RunError

FORMAT = 3

Arrays = dict[str, NDArray[Any]]
Note = TypeVar("Note", bound=BaseModel)


def write_atomically(
    path: Path, content: bytes, *, mode: int = 0o666, previous: Path | None = None
) -> None:
    """Replace `path`, moving the old file to `previous` if given. A failure leaves it as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if previous and path.exists():
            path.replace(previous)
        partial.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)  # or a power cut could undo the rename
        os.close(folder)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> RunError:
    return RunError(f"cannot write {path}: {error.strerror}. What was saved before is intact.")


def encode_stored(note: BaseModel, arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """A safetensors file whose metadata holds the format version, a JSON note and a checksum."""
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = note.model_dump_json()
    return save(dense, {"version": str(FORMAT), "note": text, "sha256": _checksum(text, dense)})


def read_stored(path: Path, note_type: type[Note]) -> tuple[Note, Arrays]:
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            check_format(path, int(metadata["version"]))
            arrays = file.get_tensors()
        if metadata["sha256"] != _checksum(metadata["note"], arrays):
            raise ValueError("its checksum does not match")
        return note_type.model_validate_json(metadata["note"]), arrays
    except InputError:
        raise
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged or not fedsieve's ({error})") from error


def format_of(path: Path) -> int:
    """Of a file that `read_stored` has accepted."""
    with safe_open(path, framework="numpy") as file:
        return int(file.metadata()["version"])


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, newer than {FORMAT}: upgrade fedsieve")


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Name a group of arrays, so that several groups can share one file or message."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Take out the group that `prefixed` named."""
    start = f"{prefix}/"
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}

"""A trained model as a safetensors file, whose tensors are its `state_dict`."""

import json
import re
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.protocol.weights import as_array
from fedsieve.common.storage.files import Arrays, encode_stored
from fedsieve.common.task.decision import Decision

RunVerdict = Literal["passed", "leaking", "inconclusive", "skipped"]
RELEASED = ("passed", "skipped")
MODEL = "model.safetensors"


class ModelNote(BaseModel):
    """What a model file says of itself."""

    model: str
    data_schema: Schema
    verdict: RunVerdict
    spared_holdouts: bool = False
    """Whether these weights, and all that they came from, never saw the clients' holdouts."""
    decision: Decision = Decision()


def encode_model(note: ModelNote, model: nn.Module) -> bytes:
    """The same bytes on every machine. safetensors itself writes its metadata in any order."""
    content = encode_stored(note, weights_of(model))
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[end:]])


def weights_of(model: nn.Module) -> Arrays:
    return {name: as_array(tensor) for name, tensor in model.state_dict().items()}


def load_weights(model: nn.Module, arrays: Arrays, path: Path) -> nn.Module:
    names = {_unwrapped(name): name for name in model.state_dict()}
    if not arrays.keys() & model.state_dict().keys():
        arrays = {names.get(_unwrapped(name), name): array for name, array in arrays.items()}
    try:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model: {error}") from error
    return model


def _unwrapped(name: str) -> str:
    """Without the prefixes that Opacus, DataParallel and torch.compile add."""
    return re.sub(r"^((_module|module|_orig_mod)\.)+", "", name)

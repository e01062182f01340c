"""A trained model as a safetensors file, whose tensors are its `state_dict`."""

import re
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import nn

from fedsieve.common.errors import InputError
from fedsieve.common.protocol.weights import as_array
from fedsieve.common.storage.files import Arrays, encode_stored


def encode_model(note: BaseModel, model: nn.Module) -> bytes:
    return encode_stored(note, weights_of(model))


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

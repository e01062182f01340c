"""A trained model as a safetensors file, whose tensors are its `state_dict`."""

from pathlib import Path

import torch
from pydantic import BaseModel
from torch import nn

from fedsieve.common.errors import InputError
from fedsieve.common.files import Arrays, encode_stored


def encode_model(note: BaseModel, model: nn.Module) -> bytes:
    return encode_stored(note, weights_of(model))


def weights_of(model: nn.Module) -> Arrays:
    return {name: tensor.numpy(force=True) for name, tensor in model.state_dict().items()}


def load_weights(model: nn.Module, arrays: Arrays, path: Path) -> nn.Module:
    try:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model: {error}") from error
    return model

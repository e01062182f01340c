"""A `state_dict` as JSON values and arrays, so that no pickle is needed to store it."""

from typing import Any

import torch
from torch import Tensor

from fedsieve.common.protocol.weights import as_array
from fedsieve.common.storage.files import Arrays


def split_state(state: Any, arrays: Arrays) -> Any:
    """Turn a `state_dict` into JSON values, moving its tensors to `arrays`: no pickle is needed."""
    if isinstance(state, Tensor):
        name = str(len(arrays))
        arrays[name] = as_array(state)
        return {"tensor": name}
    if isinstance(state, dict):
        return {"items": [[key, split_state(value, arrays)] for key, value in state.items()]}
    if isinstance(state, list | tuple):
        return [split_state(value, arrays) for value in state]
    return state


def join_state(tree: Any, arrays: Arrays) -> Any:
    if isinstance(tree, list):
        return [join_state(value, arrays) for value in tree]
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        return torch.tensor(arrays[tree["tensor"]])
    return {key: join_state(value, arrays) for key, value in tree["items"]}

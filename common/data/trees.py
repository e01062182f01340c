"""A sample of any structure as bytes, with no pickle."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from fedsieve.common.errors import InputError


def encode_tree(tree: Any) -> bytes:
    """Equal trees give equal bytes."""
    tensors: dict[str, Tensor] = {}

    def outline(node: Any) -> Any:
        if isinstance(node, Tensor | np.ndarray):
            is_tensor, name = isinstance(node, Tensor), str(len(tensors))
            tensor = torch.as_tensor(node if is_tensor else np.array(node)).detach().cpu()
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
            return {"tensor" if is_tensor else "array": name}
        if isinstance(node, Mapping):
            return {"dict": [[outline(key), outline(value)] for key, value in node.items()]}
        if isinstance(node, tuple):
            return {"tuple": list(map(outline, node))}
        if isinstance(node, list):
            return list(map(outline, node))
        if isinstance(node, np.generic):
            return node.item() if node.dtype.kind in "US" else {"scalar": outline(np.array(node))}
        if node is None or isinstance(node, str | int | float):
            return node
        raise InputError(
            f"a sample holds a {type(node).__name__}, which cannot be sent without pickle: give "
            "tensors, arrays, numbers or text, in dicts, tuples or lists"
        )

    text = bytearray(json.dumps(outline(tree)).encode())
    return save(tensors | {"outline": torch.frombuffer(text, dtype=torch.uint8)})


def decode_tree(content: bytes) -> Any:
    tensors = load(content)

    def filled(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                return tensors[name].numpy()
            case {"scalar": array}:
                return filled(array)[()]
            case {"dict": items}:
                return {filled(key): filled(value) for key, value in items}
            case {"tuple": items}:
                return tuple(map(filled, items))
            case list():
                return list(map(filled, node))
        return node

    return filled(json.loads(tensors["outline"].numpy().tobytes()))

"""A model's state as a few flat vectors, which travel much faster than many small tensors."""

import copy
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from fedsieve.common.storage.files import Arrays

Layout = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]

BUFFERS = ("buffers", "counters")
CHANGING = ("trainable", *BUFFERS)


class FlatModel:
    """Groups a model's tensors into trainable, frozen, buffers and (integer) counters.

    A tied tensor appears once. An empty group is left out.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trainable = [p for p in model.parameters() if p.requires_grad]
        if not self.trainable:
            raise ValueError("the model has no trainable parameters")
        stored = model.state_dict()
        self._names: dict[str, list[str]] = {}
        for name, parameter in model.named_parameters():
            group = "trainable" if parameter.requires_grad else "frozen"
            self._names.setdefault(group, []).append(name)
        for name, buffer in model.named_buffers():
            if name in stored:
                group = "buffers" if buffer.is_floating_point() else "counters"
                self._names.setdefault(group, []).append(name)
        is_double = any(tensor.dtype == torch.float64 for tensor in stored.values())
        self.dtype = torch.float64 if is_double else torch.float32
        self.layout: Layout = {
            group: (
                torch.empty(0, dtype=self._dtype_of(group)).numpy().dtype,
                (sum(tensor.numel() for tensor in self._tensors(group)),),
            )
            for group in self._names
        }

    def export(self, groups: Iterable[str] | None = None) -> Arrays:
        return {
            group: flatten(self._tensors(group), self._dtype_of(group)).numpy(force=True)
            for group in (self._names if groups is None else groups)
            if group in self._names
        }

    def pieces(self, groups: Iterable[str], bits: int = 32) -> dict[str, list[NDArray[Any]]]:
        """What `export` would join, without the copy. `bits` is for the trainable weights."""
        return {
            group: [
                narrowed(
                    tensor.detach().to(self._dtype_of(group)), bits if group == "trainable" else 32
                )
                for tensor in self._tensors(group)
            ]
            for group in groups
        }

    def layout_of(self, groups: Iterable[str], bits: int) -> Layout:
        layout = {group: self.layout[group] for group in groups if group in self.layout}
        if bits == 16:
            layout["trainable"] = np.dtype(np.uint16), self.layout["trainable"][1]
        return layout

    @torch.no_grad()
    def load(self, arrays: Arrays) -> None:
        """Each array is a whole group, or one frozen weight under `frozen/NAME`."""
        for key, array in arrays.items():
            group, _, name = key.partition("/")
            tensors = [self.model.get_parameter(name)] if name else self._tensors(group)
            for tensor, part in zip(
                tensors, unflatten(as_tensor(array).reshape(-1), tensors), strict=True
            ):
                tensor.copy_(part)

    def frozen(self) -> dict[str, Tensor]:
        return {name: self.model.get_parameter(name) for name in self._names.get("frozen", ())}

    def frozen_hashes(self) -> dict[str, str]:
        """By name."""
        return {
            name: hashlib.sha256(as_array(tensor).tobytes()).hexdigest()[:32]
            for name, tensor in self.frozen().items()
        }

    def describe(self) -> dict[str, str]:
        """Each tensor's role and shape, for comparing two parties' models."""
        return {
            name: f"{group} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
            for group, names in self._names.items()
            for name, tensor in zip(names, self._tensors(group), strict=True)
        }

    def _dtype_of(self, group: str) -> torch.dtype:
        return torch.int64 if group == "counters" else self.dtype

    def _tensors(self, group: str) -> list[Tensor]:
        if group == "trainable":
            return list(self.trainable)
        # Looked up afresh, because a forward pass may replace a buffer.
        find = self.model.get_parameter if group == "frozen" else self.model.get_buffer
        return [find(name) for name in self._names[group]]


def copy_of(model: nn.Module) -> nn.Module:
    """A copy that shares the frozen weights, which may be most of a model."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict`, less the frozen weights."""
    return {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }


def flatten(tensors: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    parts = [tensor.detach().reshape(-1).to(dtype) for tensor in tensors]
    return torch.cat(parts, out=blank((sum(map(len, parts)),), dtype, parts[0].device))


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. But NumPy asks for huge pages, which are far quicker to fill."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = torch.split(vector, [tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def narrowed(tensor: Tensor, bits: int) -> NDArray[Any]:
    """At 16 bits it is bfloat16, which keeps float32's range. NumPy carries that as uint16."""
    return (tensor.bfloat16().view(torch.uint16) if bits == 16 else tensor).numpy(force=True)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, but float32 holds it exactly."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def as_tensor(array: NDArray[Any]) -> Tensor:
    """A tensor to read from, without copying a message's read-only bytes."""
    tensor = from_dlpack(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor

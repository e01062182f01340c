"""The models for images, and for sound as spectrograms."""

import math

import torch
from torch import Tensor, nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError

_WIDTHS, _GROUPS, _LAST_SIDE, _DROPOUT = (16, 32, 64), 4, 8, 0.2
_PIXELS_PER_SHIFT = 24


def cnn(schema: Schema) -> nn.Module:
    layers, (channels, height, width) = _as_images(schema)
    return nn.Sequential(
        *layers,
        nn.Conv2d(channels, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * math.ceil(height / 4) * math.ceil(width / 4), schema.outputs),
    )


def convnet(schema: Schema) -> nn.Module:
    """It has GroupNorm, since BatchNorm would mix samples, and so rule out clipping them."""
    layers, (channels, *sides) = _as_images(schema)
    layers.append(_Shift([round(side / _PIXELS_PER_SHIFT) for side in sides]))
    for stage in range(max(2, math.ceil(math.log2(max(sides) / _LAST_SIDE)))):
        width = _WIDTHS[min(stage, len(_WIDTHS) - 1)]
        layers += nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)
        layers += nn.GroupNorm(_GROUPS, width), nn.ReLU()
        channels, sides = width, [math.ceil(side / 2) for side in sides]
    head = nn.Linear(channels * math.prod(sides), schema.outputs)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(_DROPOUT), head)


class _Shift(nn.Module):
    """In training, moves each image by up to so many rows and columns, and repeats its edge."""

    def __init__(self, most: list[int]) -> None:
        super().__init__()
        self._most = most

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)  # pooling is several times faster with the channels last
        if self.training:
            rows, columns = (
                (torch.arange(side) + torch.randint(-most, most + 1, (len(x), 1))).clamp(
                    0, side - 1
                )
                for side, most in zip(x.shape[1:3], self._most, strict=True)
            )
            x = x[torch.arange(len(x))[:, None, None], rows[:, :, None], columns[:, None]]
        return x.clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


class _ChannelsFirst(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2)


def _as_images(schema: Schema) -> tuple[list[nn.Module], tuple[int, ...]]:
    """The layers that shape a sample as (channels, height, width), and that shape."""
    shape = schema.shape if len(schema.shape) == 3 else (1, *schema.shape)
    unflatten: nn.Module = nn.Unflatten(1, shape)
    if schema.has_channels_last:
        unflatten, shape = nn.Sequential(unflatten, _ChannelsFirst()), (shape[2], *shape[:2])
    if len(shape) != 3 or min(shape[1:]) < 5:
        raise InputError(
            "the models cnn and convnet need images of at least 5×5, shaped (height, width), with "
            f"any channels first or last, not {schema.shape}"
        )
    return [nn.Flatten(), unflatten], shape

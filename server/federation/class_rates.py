"""Keeps each class's mean predicted risk where it was before any remedy."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import nn

from fedsieve.common.data import Schema
from fedsieve.common.protocol.notes import Shifts
from fedsieve.common.robust import robust_mean
from fedsieve.common.scores import Floats
from fedsieve.common.storage.files import Arrays
from fedsieve.common.task.losses import main_output

# As a share of what an even split would give.
_RARE = 0.7


def has_rare_class(rates: Sequence[float]) -> bool:
    return bool(rates) and min(rates) < _RARE / len(rates)


@torch.no_grad()
def output_bias(model: nn.Module, schema: Schema) -> slice | None:
    """The part of the flat trainable weights that is simply added to the logits, if any is."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ends = np.cumsum([parameter.numel() for parameter in trainable]).tolist()
    x = torch.zeros(2, *schema.shape).to(trainable[0])
    try:
        before = main_output(model.eval()(x)).flatten(1).float()
    except Exception:  # it takes other inputs, as tokens are
        return None
    for bias, end in reversed(list(zip(trainable, ends, strict=True))):
        if bias.shape == before.shape[1:] and not schema.recommends:
            kept, probe = bias.clone(), 1 + torch.arange(len(bias)).to(bias) % 3
            bias += probe
            moved = main_output(model(x)).flatten(1).float() - before
            bias.copy_(kept)
            if torch.allclose(moved, probe.float().expand_as(moved), atol=0.05):
                return slice(end - len(bias), end)
    return None


def shift_logits(
    models: Sequence[Arrays],
    bias: slice,
    answers: Iterable[tuple[Shifts, int]],
    rates: Sequence[float],
    faulty: int,
) -> None:
    """By the clients' robust mean. Each answer comes with its client's size."""
    shape = len(models), len(rates)
    usable = [
        (a.logits, size)
        for a, size in answers
        if [len(row) for row in a.logits] == [shape[1]] * shape[0]
    ]
    if len(usable) <= 2 * faulty:
        return
    logits, sizes = (np.array(part, dtype=float) for part in zip(*usable, strict=True))
    logits -= logits[:, :, [int(np.argmax(rates))]]
    shifts: Floats = robust_mean(logits, sizes, faulty)
    for weights, shift in zip(models, shifts, strict=True):
        is_one_logit = bias.stop - bias.start == 1
        weights["trainable"][bias] += np.diff(shift) if is_one_logit else shift

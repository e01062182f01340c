"""Per-sample losses, and the forms that a model's outputs may take."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedsieve.common.plugins import resolve

Loss = Callable[[Any, Tensor], Tensor]
"""From a batch's outputs and labels to one error per sample."""

_NO_LABEL = -100  # as in torch


def main_output(outputs: Any) -> Tensor:
    """A model may give more than its prediction, such as an auxiliary head's. That comes first."""
    if isinstance(outputs, Mapping):
        outputs = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    main: Tensor = outputs[0] if isinstance(outputs, tuple | list) else outputs
    return main


def converted(outputs: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """With its fractions converted, whether it is one tensor or a plain tuple of them."""
    if type(outputs) is tuple:
        return tuple(converted(part, convert) for part in outputs)
    is_fraction = isinstance(outputs, Tensor) and outputs.is_floating_point()
    return convert(outputs) if is_fraction else outputs


def class_logits(outputs: Tensor) -> Tensor:
    """A single output is the second class's logit, against a first of zero."""
    if math.prod(outputs.shape[1:]) != 1:
        return outputs
    return nn.functional.pad(outputs.reshape(-1, 1), (1, 0))


def widened(outputs: Tensor) -> Tensor:
    """16 bits hold too few digits for a loss."""
    return outputs.float() if outputs.itemsize < 4 else outputs


def usual_loss(outputs: Any, labels: Tensor) -> Tensor:
    """A sample with many labels, such as one for each pixel, gets their mean."""
    outputs, count = main_output(outputs), len(labels)
    if labels.is_floating_point():
        # Halved, which makes it a Gaussian's negative log-likelihood, as the audit's scores expect.
        losses = (outputs.reshape(labels.shape) - labels).square() / 2
    elif labels.numel() == count:
        return cross_entropy(class_logits(outputs), labels.reshape(-1).long(), reduction="none")
    elif outputs.shape == labels.shape:  # a flag for each of several labels
        losses = binary_cross_entropy_with_logits(outputs, labels.to(outputs), reduction="none")
    else:
        losses = cross_entropy(outputs, labels.long(), reduction="none").reshape(count, -1)
        labelled: Tensor = (labels != _NO_LABEL).reshape(count, -1).sum(dim=1)
        return torch.div(losses.sum(dim=1), labelled.clamp(min=1))
    return torch.mean(losses.reshape(count, -1), dim=1)


def find_loss(name: str) -> Loss:
    return resolve(name, {"auto": usual_loss}, "loss")

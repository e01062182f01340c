"""Per-sample losses, and the forms that a model's outputs may take."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fedsieve.common.errors import InputError
from fedsieve.common.plugins import resolve

Loss = Callable[[Any, Tensor], Tensor]
"""From a batch's outputs and labels to one error per sample."""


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
    if outputs.numel() != len(outputs):
        return outputs
    return nn.functional.pad(outputs.reshape(-1, 1), (1, 0))


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    labels = labels.reshape(-1) if labels.numel() == len(labels) else labels
    return nn.functional.cross_entropy(class_logits(outputs), labels.long(), reduction="none")


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Halved, which makes it a Gaussian's negative log-likelihood, as the audit's scores expect."""
    return (outputs.reshape(targets.shape) - targets).square() / 2


def usual_loss(outputs: Any, labels: Tensor) -> Tensor:
    loss = squared_error if labels.is_floating_point() else cross_entropy
    return loss(main_output(outputs), labels)


def find_loss(name: str) -> Loss:
    return resolve(name, {"auto": usual_loss}, "loss")


def losses_of(loss: Loss, outputs: Any, labels: Tensor) -> Tensor:
    """16-bit outputs are widened first, since they hold too few digits for a loss."""
    losses = loss(converted(outputs, lambda t: t.float() if t.itemsize < 4 else t), labels)
    if losses.shape != (len(labels),):
        raise InputError(
            f"a loss or error function must return one value per sample, not {tuple(losses.shape)}"
        )
    return losses

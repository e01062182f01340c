"""Fits a user's model to the features and labels of a schema, or says why it cannot."""

import contextlib
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.task.losses import Loss, usual_loss


@torch.no_grad()
def adapt(model: nn.Module, schema: Schema) -> None:
    """Give lazy layers their sizes, and convert features to a type that the model takes.

    If it takes none, `rehearse` says why, with real samples.
    """
    if (first := next(model.parameters(), None)) is None:
        raise InputError("the model has no parameters")
    # Scaled features are fractions, so only those that are passed on as they are can be tokens.
    given = [torch.float32] if schema.limit else [torch.float32, torch.int64]
    taken, modes = [], {module: module.training for module in model.modules()}
    model.eval()
    for dtype in dict.fromkeys([*given, first.dtype]):
        with contextlib.suppress(Exception):
            model(torch.zeros(2, *schema.shape, dtype=dtype, device=first.device))
            taken.append(dtype)
    for module, mode in modes.items():
        module.training = mode
    if lazy := [name for name, tensor in model.named_parameters() if is_lazy(tensor)]:
        raise InputError(
            f"the lazy {lazy[0]} gets no size from samples of {schema.shape}: give it one yourself"
        )
    if taken and not set(given) <= set(taken):
        model.register_forward_pre_hook(partial(_convert, taken))


def _convert(
    taken: list[torch.dtype], _: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return tuple(x if x.dtype in taken else x.to(taken[0]) for x in inputs)


def check_width(outputs: Tensor, count: int, schema: Schema, loss: Loss) -> None:
    if outputs.shape[:1] != (count,):
        raise InputError(
            f"the model gives {tuple(outputs.shape)} for {count} samples: not a row each"
        )
    width = outputs[0].numel()
    # Beside a number, a loss of one's own may learn more, such as its variance.
    if width == schema.outputs or (not schema.classes and loss is not usual_loss):
        return
    if width != 1 or schema.outputs != 2:
        labels = f"{schema.outputs} classes" if schema.classes else "one number to predict"
        raise InputError(
            f"the model gives {width} outputs for each sample, but the data has {labels}. Build it "
            "with schema.outputs, or list any classes that the data lacks in `classes`."
        )


def check_logit(output: Tensor, loss: Loss) -> None:
    """A single output is read as the second class's logit, so its loss must treat it as one."""
    label = torch.ones(1, dtype=torch.int64, device=output.device)
    try:
        low, even, high = (float(loss(torch.full_like(output, z), label)) for z in (-3, 1, 3))
    except (TypeError, ValueError):
        return  # it takes more than the output, and cannot be probed
    except RuntimeError:
        low = even = high = float("nan")
    if not low > even >= high:
        raise InputError(
            "a model with one output must give the logit of the second class, not a probability: "
            "leave out the sigmoid, and use BCEWithLogitsLoss"
        )

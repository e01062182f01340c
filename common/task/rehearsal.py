"""Tries a model on a few samples, so that one that does not suit them is named as the cause."""

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve.common.data import Samples, Schema
from fedsieve.common.errors import InputError
from fedsieve.common.learner import Learner, Work
from fedsieve.common.protocol.weights import BUFFERS
from fedsieve.common.task.devices import device_of
from fedsieve.common.task.evaluation import errors_of, outputs_of
from fedsieve.common.task.losses import Loss, usual_loss


def rehearse(
    model: nn.Module, samples: Samples, schema: Schema, loss: Loss, batch_size: int
) -> None:
    """In evaluation and in training. The model is left as it was."""
    few, doing = samples[np.unique(samples.y, return_index=True)[1][-3:]], "in evaluation"
    try:
        outputs = outputs_of(model, few.x)
        _check_width(outputs, len(few), schema, loss)
        errors_of(model, few, loss)
        if len(schema.classes) == 2 and outputs[0].numel() == 1:
            _check_logit(outputs[:1].float().to(device_of(model)), loss)
        doing = "in training"
        learner = Learner(model, few, name="rehearsal", loss=loss)
        buffers = learner.flat.export(BUFFERS)
        gradient = learner.gradient(Work(batch_size=min(batch_size, 3)))
        learner.flat.load(buffers)
    except InputError:
        raise
    except Exception as error:  # it is the user's code
        problem = f"the model does not fit these labels and samples of {schema.shape}"
        problem += f", {doing}: {error}"
        if schema.limit and "indices" in str(error):
            problem += ". If it takes tokens, set standardise = false."
        raise InputError(problem) from error
    if not gradient.isfinite().all():
        raise InputError("the model's first gradient is not finite: check the model and its loss")


def _check_width(outputs: Tensor, count: int, schema: Schema, loss: Loss) -> None:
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


def _check_logit(output: Tensor, loss: Loss) -> None:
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

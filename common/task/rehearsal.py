"""Tries a model on a few samples, so that one that does not suit them is named as the cause."""

import numpy as np
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.errors import InputError
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.protocol.weights import BUFFERS
from fedsieve.common.task.base import Task
from fedsieve.common.task.evaluation import errors_of


def rehearse(task: Task, model: nn.Module, samples: Samples, batch_size: int) -> None:
    """In evaluation and in training. The model is left as it was."""
    of_each_label = np.unique(samples.y, return_index=True)[1]
    few, doing = samples[np.resize([*of_each_label[-2:], len(samples) - 1], 3)], "in evaluation"
    try:
        task.check(model, few)
        errors_of(task, model, few)
        doing = "in training"
        learner = Learner(model, few, name="rehearsal", task=task)
        buffers = learner.flat.export(BUFFERS)
        gradient = learner.gradient(Assignment(batch_size=min(batch_size, len(few))))
        learner.flat.load(buffers)
    except InputError:
        raise
    except Exception as error:  # it is the user's code
        problem = f"the model does not fit these samples and labels, {doing}: {error}"
        if "indices" in str(error) and samples.records is None:
            problem += ". If it takes tokens, set standardise = false."
        raise InputError(problem) from error
    if not gradient.isfinite().all():
        raise InputError("the model's first gradient is not finite: check the model and its loss")

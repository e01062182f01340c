"""Training by one party, as for a reference model or a client's model of its own."""

import math
from collections.abc import Iterator

from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.learner import Assignment, Learner
from fedsieve.common.optimizers.building import learning_rate, optimizer_for, take_step
from fedsieve.common.settings import Method
from fedsieve.common.task.base import Task
from fedsieve.common.task.building import build_model

_MOMENTS = 10


def train_alone(
    method: Method, task: Task, samples: Samples, name: str, model: nn.Module | None = None
) -> Iterator[nn.Module]:
    """Train as a federation of one client would. Gives the model at moments up to its end."""
    model = model or build_model(task, method.seed, name, device=method.device)
    learner = Learner(model, samples, name=name, task=task, treatment=method.treatment)
    optimizer, schedule = optimizer_for(model, method, name)
    moments = moments_of(method.last_round)
    recipe, gradient = method.recipe.model_dump(), None
    for number in range(1, method.last_round + 1):
        work = Assignment.model_construct(
            **recipe, seed=method.seed, round=number, learning_rate=learning_rate(optimizer)
        )
        start = learner.flat.export(["trainable"] if work.local_steps > 1 else [])
        gradient = learner.gradient(work, gradient)
        learner.flat.load(start)  # local steps have moved the weights
        take_step(optimizer, learner.flat, gradient.clone())
        schedule.step()
        if number in moments:
            yield model


def moments_of(rounds: int) -> set[int]:
    return {math.ceil(rounds * (i + 1) / _MOMENTS) for i in range(_MOMENTS)}

"""From names in the settings to a task and its model."""

from torch import nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import instance_of, resolve
from fedsieve.common.protocol.weights import FlatModel
from fedsieve.common.storage.files import Arrays
from fedsieve.common.task.base import Task
from fedsieve.common.task.built_in import SchemaTask
from fedsieve.common.task.devices import device_of, find_device, seeded
from fedsieve.common.task.losses import find_loss
from fedsieve.common.task.recommender import RecommenderTask


def task_for(schema: Schema, model: str, loss: str = "auto", error: str = "loss") -> Task:
    """The names must come from this machine's own settings. A user's Task goes by its model's."""
    if not schema.is_opaque:
        scoring = resolve(error, {"loss": None}, "error function")
        kind = RecommenderTask if schema.recommends and model == "factors" else SchemaTask
        return kind(find_loss(loss), scoring, schema=schema, model_name=model)
    if not isinstance(task := instance_of(model, "task"), Task):
        raise InputError(f"{model} is not a subclass of fedsieve.common.task.Task")
    if error != "loss":
        raise InputError("in place of audit.error, give the Task a method errors(model, batch)")
    return task


def build_like(base: nn.Module, task: Task, *seed: int | str, start: Arrays) -> nn.Module:
    """A new model that shares the frozen weights of `base`, and begins with any in `start`."""
    model = build_model(task, *seed, device=str(device_of(base)))
    for own, shared in zip(model.parameters(), base.parameters(), strict=True):
        if not own.requires_grad:
            own.data = shared.data
    FlatModel(model).load(start)
    return model


def build_model(task: Task, *seed: int | str, device: str = "cpu") -> nn.Module:
    """A new model whose initial weights depend only on `seed`."""
    where = find_device(device)
    with seeded(*seed):
        try:
            return task.model().to(where)
        except InputError:
            raise
        except Exception as error:  # it is the user's code
            raise InputError(f"cannot build the model: {error!r}") from error

"""From names in the settings to a task and its model."""

from torch import nn

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import instance_of, resolve
from fedsieve.common.task.base import Task
from fedsieve.common.task.built_in import SchemaTask
from fedsieve.common.task.devices import find_device, seeded
from fedsieve.common.task.losses import find_loss


def task_for(schema: Schema, model: str, loss: str = "auto", error: str = "loss") -> Task:
    """The names must come from this machine's own settings. A user's Task goes by its model's."""
    if not schema.is_opaque:
        scoring = resolve(error, {"loss": None}, "error function")
        return SchemaTask(find_loss(loss), scoring, schema=schema, model_name=model)
    if not isinstance(task := instance_of(model, "task"), Task):
        raise InputError(f"{model} is not a subclass of fedsieve.common.task.Task")
    if error != "loss":
        raise InputError("in place of audit.error, give the Task a method errors(model, batch)")
    return task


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

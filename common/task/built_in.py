"""The task of data that fedsieve reads itself: one array of features, and a label for each row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve.common.data import Dataset, Samples, Schema
from fedsieve.common.models import MODELS
from fedsieve.common.plugins import resolve
from fedsieve.common.scores import Floats
from fedsieve.common.task.base import Task
from fedsieve.common.task.decision import Decision
from fedsieve.common.task.devices import device_of
from fedsieve.common.task.evaluation import outputs_of
from fedsieve.common.task.fitting import adapt, check_logit, check_width
from fedsieve.common.task.losses import Loss, converted, main_output, usual_loss, widened
from fedsieve.common.task.metrics import predictions, usual_metrics


@dataclass(frozen=True)
class ArrayTask(Task):
    """All that training needs, for a model that is built already."""

    loss: Loss = usual_loss
    error: Loss | None = None
    evaluation_batch_size = 1024

    def item(self, samples: Samples, row: int, *, training: bool) -> Any:
        return tuple(part[0] for part in self.batch(samples, np.array([row]), training=training))

    def batch(self, samples: Samples, rows: np.ndarray[Any, Any], *, training: bool) -> Any:
        return torch.from_numpy(np.asarray(samples.x[rows])), torch.from_numpy(samples.y[rows])

    def losses(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss(converted(self.outputs(model, batch), widened), batch[1])

    def errors(self, model: nn.Module, batch: Any) -> Tensor:
        """In float64, where the losses of confident predictions still differ from zero."""
        outputs, error = self.outputs(model, batch), self.error or self.loss
        try:
            return error(converted(outputs, lambda part: part.cpu().double()), batch[1].cpu())
        except RuntimeError:  # it holds weights of its own, of the type and device of training
            return error(converted(outputs, widened), batch[1])

    def strata(self, model: nn.Module, samples: Samples) -> int:
        if samples.y.size != len(samples) or samples.y.dtype.kind not in "iub":
            return 0
        return max(outputs_of(self, model, samples[:1]).numel(), int(samples.y.max()) + 1)


@dataclass(frozen=True, kw_only=True)
class SchemaTask(ArrayTask):
    """With the model that the settings name, and the schema that encodes its data."""

    schema: Schema
    model_name: str
    decision: Decision = Decision()  # noqa: RUF009  (it is frozen)

    def model(self) -> nn.Module:
        builder: Callable[[Schema], nn.Module] = resolve(self.model_name, MODELS, "model")
        model = builder(self.schema)
        if self.model_name not in MODELS or not self.schema.limit:
            adapt(model, self.schema)
        return model

    def batch(self, samples: Samples, rows: np.ndarray[Any, Any], *, training: bool) -> Any:
        x, y = super().batch(samples, rows, training=training)
        if training and samples.records is not None:  # a reader's Dataset augments them
            records = samples.records[rows]
            if len(varied := np.flatnonzero(records.astype(bool))):
                drawn = np.stack([record.drawn()[0] for record in records[varied]])
                features = self.schema.features(Dataset("a batch", drawn, None, rows[varied]))
                x[varied] = torch.from_numpy(np.asarray(features))
        return x, y

    def metrics(self, model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
        pairs = ((main_output(self.outputs(model, b)).cpu().double(), b[1].cpu()) for b in batches)
        outputs, labels = map(torch.cat, zip(*pairs, strict=True))
        return usual_metrics(self.predicted(outputs), labels.numpy(), self.schema, self.decision)

    def predicted(self, outputs: Tensor) -> Floats:
        return predictions(outputs, self.schema, self.decision).numpy()

    def check(self, model: nn.Module, samples: Samples) -> None:
        outputs = outputs_of(self, model, samples)
        check_width(outputs, len(samples), self.schema, self.loss)
        if len(self.schema.classes) == 2 and outputs[0].numel() == 1:
            check_logit(outputs[:1].float().to(device_of(model)), self.loss)


def deciding(task: Task, decision: Decision) -> Task:
    """A user's Task decides in its own way."""
    return replace(task, decision=decision) if isinstance(task, SchemaTask) else task

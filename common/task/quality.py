"""How good a model is on some samples, overall and by class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field
from torch import nn

from fedsieve.common.data import Samples
from fedsieve.common.robust import robust_mean
from fedsieve.common.task.base import Task
from fedsieve.common.task.built_in import SchemaTask
from fedsieve.common.task.evaluation import errors_of, metrics_of, outputs_of

MAX_CLASSES = 100
"""With more, there are no figures by class."""

_Name = Annotated[str, Field(max_length=200)]
_Shares = Annotated[dict[_Name, Annotated[float, Field(ge=0, le=1)]], Field(max_length=MAX_CLASSES)]
_Number = Annotated[float, Field(ge=-1e100, le=1e100)]
_HIGHER_IS_BETTER = ("accuracy", "auc", "f1")


class Quality(BaseModel):
    samples: int = Field(ge=1, lt=2**40)
    loss: _Number
    metrics: dict[_Name, _Number] = Field(max_length=100)
    """The first is the one to go by."""
    recall: _Shares = {}
    risk: _Shares = {}
    """Each class's mean predicted probability."""

    @classmethod
    def measure(cls, task: Task, model: nn.Module, samples: Samples) -> Self:
        metrics, loss = metrics_of(task, model, samples), errors_of(task, model, samples).mean()
        quality = cls(samples=len(samples), loss=loss, metrics=metrics)
        if isinstance(task, SchemaTask) and 0 < len(names := task.schema.classes) <= MAX_CLASSES:
            chances = task.predicted(outputs_of(task, model, samples))
            is_right = task.decision.classes(chances) == samples.y
            quality.risk = dict(zip(names, chances.mean(axis=0).tolist(), strict=True))
            quality.recall = {
                names[label]: float(is_right[samples.y == label].mean())
                for label in np.unique(samples.y)
            }
        return quality

    @classmethod
    def pooled(cls, parts: Sequence["Quality"], faulty: int = 0) -> "Quality":
        """The mean by size. No `faulty` parts can take a figure outside the others' range."""
        faulty = min(faulty, (len(parts) - 1) // 2)

        def mean(tables: Sequence[Mapping[str, float]]) -> dict[str, float]:
            usual_order = Counter(map(tuple, tables)).most_common(1)[0][0]
            found = {}
            for name in dict.fromkeys([*usual_order, *(key for t in tables for key in t)]):
                pairs = [
                    (t[name], p.samples) for t, p in zip(tables, parts, strict=True) if name in t
                ]
                if len(pairs) > 2 * faulty:
                    values, sizes = np.transpose(pairs)
                    found[name] = float(robust_mean(values, sizes, faulty))
            return found

        return cls.model_construct(
            samples=sum(part.samples for part in parts),
            loss=mean([{"loss": part.loss} for part in parts])["loss"],
            metrics=mean([part.metrics for part in parts]),
            recall=mean([part.recall for part in parts]),
            risk=mean([part.risk for part in parts]),
        )

    @property
    def merit(self) -> float:
        """One number to compare two models by. Higher is better."""
        known = [self.metrics[name] for name in _HIGHER_IS_BETTER if name in self.metrics]
        return float(np.mean(known)) if known else -self.metrics.get("rmse", self.loss)

    def skill(self, spread: float) -> float | None:
        """From 0 for a blind guess to 1. `spread` is that of a number to predict."""
        if "auc" in self.metrics:
            return 2 * self.metrics["auc"] - 1
        if (count := len(self.recall)) > 1:
            return (sum(self.recall.values()) - 1) / (count - 1)
        return 1 - (self.metrics["rmse"] / spread) ** 2 if "rmse" in self.metrics else None

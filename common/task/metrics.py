"""The predictions and metrics of a classifier, or of a model that predicts a number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.scores import Floats
from fedsieve.common.task.losses import class_logits

_IMBALANCED = 0.35


def predictions(outputs: Tensor, schema: Schema) -> Floats:
    """Each class's probability, (m, classes), or the number predicted, (m,)."""
    outputs = outputs.reshape(len(outputs), -1)
    if schema.classes:
        if (logits := class_logits(outputs)).shape[1] != len(schema.classes):
            raise InputError(
                f"the model gives {outputs.shape[1]} outputs for {len(schema.classes)} classes"
            )
        return logits.softmax(dim=1).numpy()
    return np.asarray(outputs[:, 0].numpy() * schema.target[1] + schema.target[0])


def usual_metrics(predicted: Floats, labels: NDArray[Any], schema: Schema) -> dict[str, float]:
    """The first is the one to go by. With two classes, the rarer counts as positive."""
    # It is slow to import, and `predict` has no use for it.
    from sklearn.metrics import (
        f1_score,
        mean_absolute_error,
        roc_auc_score,
        root_mean_squared_error,
    )

    if not np.isfinite(predicted).all():
        raise RunError("training diverged: lower the learning rate")
    if not schema.classes:
        truth = labels * schema.target[1] + schema.target[0]
        rmse, mae = root_mean_squared_error(truth, predicted), mean_absolute_error(truth, predicted)
        return {"rmse": float(rmse), "mae": float(mae)}
    chosen = predicted.argmax(axis=1)
    found = {"accuracy": float((chosen == labels).mean())}
    counts = np.bincount(labels, minlength=2)
    if len(schema.classes) > 2 or not counts.all():
        return found
    rare = int(counts[1] <= counts[0])
    positive = labels == rare
    auc = {"auc": float(roc_auc_score(positive, predicted[:, rare]))}
    found |= auc | {"f1": float(f1_score(positive, chosen == rare))}
    return auc | found if positive.mean() < _IMBALANCED else found

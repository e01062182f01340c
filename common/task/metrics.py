"""The predictions and metrics of a classifier, or of a model that predicts a number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsieve.common.data import Schema
from fedsieve.common.errors import InputError, RunError
from fedsieve.common.scores import Floats
from fedsieve.common.task.decision import IMBALANCED, Decision
from fedsieve.common.task.losses import class_logits

_RISK_GROUPS = 10


def predictions(outputs: Tensor, schema: Schema, decision: Decision) -> Tensor:
    """Each class's probability, (m, classes), or the number predicted, (m,)."""
    outputs = outputs[:, None].flatten(1)
    if schema.classes:
        if (logits := class_logits(outputs)).shape[1] != len(schema.classes):
            raise InputError(
                f"the model gives {outputs.shape[1]} outputs for {len(schema.classes)} classes"
            )
        if len(schema.classes) == 2:
            logits = logits * decision.scale + logits.new_tensor([0, decision.shift])
        return logits.softmax(dim=1)
    return outputs[:, 0] * schema.target[1] + schema.target[0]


def usual_metrics(
    predicted: Floats, labels: NDArray[Any], schema: Schema, decision: Decision
) -> dict[str, float]:
    """The first is the one to go by. With two classes, the rarer counts as positive."""
    # It is slow to import, and `predict` has no use for it.
    from sklearn.metrics import (
        average_precision_score,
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
    chosen = decision.classes(predicted)
    found = {"accuracy": float((chosen == labels).mean())}
    counts = np.bincount(labels, minlength=2)
    if len(schema.classes) > 2 or not counts.all():
        return found
    rare = int(counts[1] <= counts[0])
    positive = labels == rare
    risks = predicted[:, rare]
    auc = {"auc": float(roc_auc_score(positive, risks))}
    found |= auc | {
        "f1": float(f1_score(positive, chosen == rare)),
        "average_precision": float(average_precision_score(positive, risks)),
        "calibration_error": _calibration_error(positive, risks),
    }
    return auc | found if positive.mean() < IMBALANCED else found


def _calibration_error(positive: NDArray[np.bool_], risks: Floats) -> float:
    """How far the mean risk is from the true rate, on average over the tenths by risk."""
    groups = np.array_split((risks - positive)[np.argsort(risks, kind="stable")], _RISK_GROUPS)
    return float(sum(abs(group.sum()) for group in groups) / len(risks))

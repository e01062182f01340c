"""The interface between fedsieve and whatever is being learned."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from fedsieve.common.data import Samples
from fedsieve.common.data.own import from_task
from fedsieve.common.task.losses import converted, main_output, usual_loss, widened

_LABEL_KEYS = ("labels", "label")
_MAX_VALUES_IN_FLOAT64 = 2**22


class Task:
    """A model, its data and its loss. Subclass it, and name it in the setting `task`.

    Only `dataset` and `model` are needed where a sample is `(inputs, label)`, or a dict with
    `labels`. docs/tasks.md explains the rest.

    >>> class Parity(Task):
    ...     def dataset(self, path):
    ...         return [(torch.tensor([n % 2, 1.0]), n % 2) for n in range(10)]
    ...
    ...     def model(self):
    ...         return nn.Linear(2, 2)
    >>> task = Parity()
    >>> task.losses(task.model(), task.collate(task.dataset(None))).shape
    torch.Size([10])
    """

    evaluation_batch_size = 64
    """Only so many samples' outputs are ever in memory together."""

    def dataset(self, path: Path) -> Any:
        """One party's samples: a torch Dataset, or any sequence."""
        raise NotImplementedError(f"{type(self).__name__} needs a method dataset(path)")

    def model(self) -> nn.Module:
        """A new model. Weights that need no gradient are frozen."""
        raise NotImplementedError(f"{type(self).__name__} needs a method model()")

    def collate(self, samples: Sequence[Any]) -> Any:
        """Join samples into a batch, as a DataLoader's `collate_fn` does."""
        return default_collate(list(samples))

    def augment(self, sample: Any) -> Any:
        """Change a sample at random, with torch's generator. It is called only in training."""
        return sample

    def losses(self, model: nn.Module, batch: Any) -> Tensor:
        """One loss for each sample of a batch, (n,). The audit scores by it too.

        By default it is the cross-entropy for whole-number labels, a logistic loss for booleans,
        and half the squared error for fractions. It is averaged over a sample's labels.
        """
        outputs = main_output(self.outputs(model, batch))
        # Where it is cheap: in float64, confident predictions' losses still differ from zero.
        is_scored = not torch.is_grad_enabled() and outputs.numel() <= _MAX_VALUES_IN_FLOAT64
        return usual_loss(
            converted(outputs, Tensor.double if is_scored else widened), _labels(batch)
        )

    def outputs(self, model: nn.Module, batch: Any) -> Any:
        """Call the model on all of a batch but its labels. `predict` gives the main output."""
        if isinstance(batch, Mapping):
            return model(**{key: part for key, part in batch.items() if key not in _LABEL_KEYS})
        *inputs, _ = batch
        return model(*inputs)

    def metrics(self, model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
        """How good the model is on these batches of test data. The first is the one to go by."""
        return {"loss": float(torch.cat([self.losses(model, batch) for batch in batches]).mean())}

    def identity(self, sample: Any) -> Any:
        """What makes two samples copies, which are then planted and withdrawn together."""
        return sample

    def stratum(self, sample: Any) -> int:
        """A sample's class, or another group numbered from 0, as far as it has one.

        The anchor is used group by group, and a client withdraws at most half of any.
        """
        try:
            label = np.asarray(_labels(sample))
        except (KeyError, TypeError, ValueError):
            return 0
        return max(0, int(label.item())) if label.size == 1 and label.dtype.kind in "iub" else 0

    def samples(self, dataset: Any) -> Samples:
        """A Dataset in the form that `Learner` and `TrustedGradient` take."""
        data = from_task(Path("the dataset"), self, dataset)
        return Samples.of(data.x, data.require_labels().astype(np.int64), records=data.records)

    def item(self, samples: Samples, row: int, *, training: bool) -> Any:
        """One sample as its Dataset gave it, and augmented anew for training."""
        assert samples.records is not None
        record = samples.records[row]
        return self.augment(record.drawn()) if training else record.view()

    def batch(self, samples: Samples, rows: np.ndarray[Any, Any], *, training: bool) -> Any:
        return self.collate([self.item(samples, row, training=training) for row in rows])

    def errors(self, model: nn.Module, batch: Any) -> Tensor:
        """What the audit scores each sample by, if that is not its loss."""
        return self.losses(model, batch)

    def strata(self, model: nn.Module, samples: Samples) -> int:
        """How many there are."""
        return int(samples.y.max()) + 1

    def joint_length(self, counts: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """How long the sum of so many of one user's gradients may be, if each has length 1."""
        return counts

    def check(self, model: nn.Module, samples: Samples) -> None:
        """Raise `InputError` if the model would run on these samples, but to no purpose."""


def _labels(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch["labels" if "labels" in batch else "label"]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError("a batch has no labels: give the Task a method losses(model, batch)")
    return batch[-1]

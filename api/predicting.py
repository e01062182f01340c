"""Predictions from a run's model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset as TorchDataset

from fedsieve.api.objects import named
from fedsieve.common.data import Dataset, Samples, read_dataset
from fedsieve.common.data.own import from_pairs, from_task
from fedsieve.common.errors import InputError
from fedsieve.common.scores import Floats
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.common.task import Task
from fedsieve.common.task.building import task_for
from fedsieve.common.task.evaluation import outputs_of
from fedsieve.common.task.metrics import predictions
from fedsieve.server.run.records import RELEASED
from fedsieve.server.run.saved import SavedModel

log = logging.getLogger(__name__)

Code = str | Callable[..., Any] | Task | None


class Predictor:
    """A run's model, with its schema.

    Args:
        run: A run's folder, or its model file.
        model: The function that builds the model, if it is your own. A file never chooses code.
        task: Likewise, the `Task`.
        reader: Likewise, the function that reads data.
        day_first: Whether 01/02/2026 is in February. By default, as in the run.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.

    >>> Predictor("runs/first")("test.npz").shape
    (100, 4)
    """

    def __init__(
        self,
        run: str | Path,
        *,
        model: Code = None,
        task: Code = None,
        reader: Code = None,
        day_first: bool | None = None,
        device: str = "cpu",
    ) -> None:
        self._saved = saved = SavedModel.read(Path(run))
        if not saved.note:
            raise InputError(f"{saved.path} was not written by fedsieve, so its inputs are unknown")
        if saved.note.verdict not in RELEASED:
            log.warning(
                "Warning: this model was not released: its audit was %s.", saved.note.verdict
            )
        self._code = {"model": model, "task": task, "reader": reader}
        self._day_first = saved.defaults().get("day_first") if day_first is None else day_first
        self.schema = saved.note.data_schema
        with named(self._code) as names:
            name = saved.model_name(names["task"] or names["model"])
            self.model = saved.build(name, self.schema, device).eval()
            self._task = task_for(self.schema, name)

    def __call__(self, data: Any) -> Floats:
        """For a path, array or Dataset: each class's probability, a number, or a Task's outputs."""
        return self._predict(self._read(data))

    def write(self, data: str | Path, out: str | Path) -> int:
        """Write a CSV file with a row for each sample, and give their count."""
        if Path(out).exists() and Path(out).samefile(data):
            raise InputError(f"--out would overwrite the data in {data}")
        samples, classes = self._read(data), self.schema.classes
        found = self._predict(samples)
        header = ["prediction", *(f"p_{name}" for name in classes)]
        rows = ([classes[p.argmax()], *p.tolist()] if classes else [float(p)] for p in found)
        if self.schema.is_opaque:
            header = [f"output_{index}" for index in range(found[0].size)]
            rows = (outputs.ravel().tolist() for outputs in found)
        if samples.files is not None:
            header = ["file", *header]
            rows = ([file, *row] for file, row in zip(samples.files.tolist(), rows, strict=True))
        write_csv(Path(out), [header, *rows])
        return len(samples)

    def _read(self, data: Any) -> Dataset:
        is_path = isinstance(data, str | Path)
        if self.schema.is_opaque:
            found = self._task.dataset(Path(data)) if is_path else data
            return from_task(Path(data if is_path else "the dataset"), self._task, found)
        if not is_path:
            return from_pairs(
                Path("the array"), data if isinstance(data, TorchDataset) else (data, None)
            )
        with named(self._code) as names:
            self._saved.check_code({"reader": names["reader"]})
            return read_dataset(
                data,
                ignore=self._saved.defaults().get("ignore", ()),
                labelled=False,
                day_first=self._day_first,
                dates=self.schema.reads_dates,
                reader=names["reader"],
            )

    def _predict(self, data: Dataset) -> Floats:
        blank = np.zeros(len(data), dtype=np.int64)
        samples = Samples(self.schema.features(data), blank, blank, records=data.records)
        outputs = outputs_of(self._task, self.model, samples)
        return outputs.numpy() if self.schema.is_opaque else predictions(outputs, self.schema)

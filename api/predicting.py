"""Predictions from a run's model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from fedsieve.common.data import Dataset, read_dataset
from fedsieve.common.data.arrays import from_pairs
from fedsieve.common.errors import InputError
from fedsieve.common.plugins import name_of
from fedsieve.common.scores import Floats
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.common.task.metrics import predictions
from fedsieve.server.run.records import RELEASED
from fedsieve.server.run.saved import SavedModel

log = logging.getLogger(__name__)

Code = str | Callable[..., Any] | None


class Predictor:
    """A run's model, with its schema.

    Args:
        run: A run's folder, or its model file.
        model: The function that builds the model, if it is your own. A file never chooses code.
        reader: Likewise, the function that reads data.
        day_first: Whether 01/02/2026 is in February. By default, as in the run.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.
    """

    def __init__(
        self,
        run: str | Path,
        *,
        model: Code = None,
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
        model, self._reader = (name_of(c) if callable(c) else c for c in (model, reader))
        self._day_first = saved.defaults().get("day_first") if day_first is None else day_first
        self.schema = saved.note.data_schema
        self.model = saved.build(saved.model_name(model), self.schema, device).eval()

    def __call__(self, data: str | Path | ArrayLike) -> Floats:
        """For a path or an array: each class's probability, or the number predicted."""
        return self._predict(self._read(data))

    def write(self, data: str | Path, out: str | Path) -> int:
        """Write a CSV file with a row for each sample, and give their count."""
        if Path(out).exists() and Path(out).samefile(data):
            raise InputError(f"--out would overwrite the data in {data}")
        samples, classes = self._read(data), self.schema.classes
        found = self._predict(samples)
        header = ["prediction", *(f"p_{name}" for name in classes)]
        rows = ([classes[p.argmax()], *p.tolist()] if classes else [float(p)] for p in found)
        if samples.files is not None:
            header = ["file", *header]
            rows = ([file, *row] for file, row in zip(samples.files.tolist(), rows, strict=True))
        write_csv(Path(out), [header, *rows])
        return len(samples)

    def _read(self, data: str | Path | ArrayLike) -> Dataset:
        if not isinstance(data, str | Path):
            return from_pairs(Path("the array"), (data, None))
        self._saved.check_code({"reader": self._reader})
        ignore = self._saved.defaults().get("ignore", ())
        return read_dataset(
            Path(data),
            ignore=ignore,
            labelled=False,
            day_first=self._day_first,
            dates=self.schema.reads_dates,
            reader=self._reader,
        )

    def _predict(self, samples: Dataset) -> Floats:
        return predictions(self.model, self.schema.features(samples), self.schema)

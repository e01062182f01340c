"""Predictions from a run's model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset as TorchDataset

from fedsieve.api.objects import named
from fedsieve.api.recommending import top_items, with_blank_columns
from fedsieve.common.data import Dataset, Samples, read_dataset
from fedsieve.common.data.dataset import canonical
from fedsieve.common.data.own import from_pairs, from_task
from fedsieve.common.data.tables.named import is_frame
from fedsieve.common.errors import InputError
from fedsieve.common.scores import Floats
from fedsieve.common.storage.model_file import RELEASED
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.common.task import Task
from fedsieve.common.task.building import task_for
from fedsieve.common.task.built_in import SchemaTask, deciding
from fedsieve.common.task.evaluation import outputs_of
from fedsieve.common.task.recommender import RecommenderTask
from fedsieve.server.run.saved import SavedModel

log = logging.getLogger(__name__)

Code = str | Callable[..., Any] | Task | None


class Predictor:
    """A run's model, with its schema.

    Args:
        run: A run's folder, a client's folder for it, or its model file.
        history: For a recommender, a table of its users' known ratings.
        label: That table's label column. By default, the run's, or the one that is no feature.
        model: The function that builds the model, if it is your own. A file never chooses code.
        task: Likewise, the `Task`.
        reader: Likewise, the function that reads data.
        day_first: Whether 01/02/2026 is in February. By default, as in the run.
        decimal: The decimal mark, for a number such as 1,234. By default, as in the run.
        encoding: A text file's. By default, it is detected.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.

    >>> Predictor("runs/first")("test.npz").shape
    (100, 4)
    """

    def __init__(
        self,
        run: str | Path,
        *,
        history: str | Path | None = None,
        label: str | None = None,
        model: Code = None,
        task: Code = None,
        reader: Code = None,
        day_first: bool | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        device: str = "cpu",
    ) -> None:
        self._saved = saved = SavedModel.read(Path(run))
        if not saved.note:
            raise InputError(f"{saved.path} was not written by fedsieve, so its inputs are unknown")
        self.is_released = saved.note.verdict in RELEASED
        if not self.is_released:
            log.warning(
                "Warning: this model was not released: its audit was %s.", saved.note.verdict
            )
        self._code = {"model": model, "task": task, "reader": reader}
        if decimal not in (None, ".", ","):
            raise InputError('the decimal mark is "." or ","')
        run_had = saved.defaults()
        self._reading: dict[str, Any] = {
            "ignore": run_had.get("ignore", ()),
            "day_first": run_had.get("day_first") if day_first is None else day_first,
            "decimal": decimal or run_had.get("decimal"),
            "encoding": encoding,
        }
        self.schema = saved.note.data_schema
        with named(self._code) as names:
            name = saved.model_name(names["task"] or names["model"])
            self.model = saved.build(name, self.schema, device).eval()
            self.decision = saved.note.decision
            self._task = deciding(task_for(self.schema, name), self.decision)
        self._history = Path(history) if history else None
        self._known: Dataset | None = None
        if history and not isinstance(self._task, RecommenderTask):
            raise InputError("--history is for a recommender that holds no user's terms")
        if isinstance(self._task, RecommenderTask):
            known = self.schema.no_samples()
            if history:
                self._known = self._read_history(Path(history), label)
                known = self.schema.encode(self._known)
            else:
                log.warning("With no --history, every user is predicted to be an ordinary one.")
            self._task = replace(self._task, history=known)

    def __call__(self, data: Any) -> Floats:
        """Each class's probability, a number, or a Task's outputs.

        `data` is a path, an array, a DataFrame or a torch Dataset.
        """
        return self._predict(self._read(data))

    def write(self, data: str | Path, out: str | Path, keep: Sequence[str] = ()) -> int:
        """Write a CSV file with a row for each sample, and give their count.

        The columns of `data` that `keep` names come first.
        """
        self._check_output(data, out)
        samples, classes = self._read(data, keep), self.schema.classes
        found = self._predict(samples)
        header = ["prediction", *(f"p_{name}" for name in classes)]
        rows = (np.ravel(outputs).tolist() for outputs in found)
        if classes:
            chosen = self.decision.classes(found)
            rows = ([classes[index], *row] for index, row in zip(chosen, rows, strict=True))
        elif self.schema.is_opaque:
            header = [f"output_{index}" for index in range(found[0].size)]
        kept = {} if samples.files is None else {"file": samples.files.tolist()}
        for name in keep:
            if canonical(name) not in samples.columns:
                raise InputError(f"{data} has no column {name!r} to keep")
            kept[name] = samples.texts(canonical(name)).to_pylist()
        header = [*kept, *header]
        rows = ([*own, *row] for row, *own in zip(rows, *kept.values(), strict=True))
        write_csv(Path(out), [header, *rows])
        return len(samples)

    def write_top(self, data: str | Path, out: str | Path, count: int) -> int:
        """Write the best `count` of the items in `data` for each user of the history."""
        self._check_output(data, out)
        if self._known is None:
            raise InputError("--top needs a recommender, and --history")
        header, rows = top_items(self.schema, self._read(data), self._known, self._predict, count)
        write_csv(Path(out), [header, *rows])
        return len(rows)

    def _check_output(self, data: str | Path, out: str | Path) -> None:
        for given in filter(None, (data, self._history)):
            if Path(out).exists() and Path(out).samefile(given):
                raise InputError(f"--out would overwrite the data in {given}")

    def _read_history(self, path: Path, label: str | None) -> Dataset:
        if not (label := label or self._saved.defaults().get("label")):
            used = {self.schema.user, *(column.name for column in self.schema.columns)}
            others = [name for name in self._read(path).columns if name not in used]
            label = others[0] if len(others) == 1 else None
        data = read_dataset(path, label=label, **self._reading)
        return with_blank_columns(data, self.schema)

    def _read(self, data: Any, keep: Sequence[str] = ()) -> Dataset:
        is_path = isinstance(data, str | Path)
        if self.schema.is_opaque:
            found = self._task.dataset(Path(data)) if is_path else data
            return from_task(Path(data if is_path else "the dataset"), self._task, found)
        if not is_path and not is_frame(data):
            return from_pairs(
                Path("the array"), data if isinstance(data, TorchDataset) else (data, None)
            )
        ignore = set(map(canonical, self._reading["ignore"])) - set(map(canonical, keep))
        reading: dict[str, Any] = self._reading | {"ignore": list(ignore)}
        with named(self._code | {"data": data}) as names:
            self._saved.check_code({"reader": names["reader"]})
            return read_dataset(
                names["data"],
                **reading,
                labelled=False,
                dates=self.schema.reads_dates,
                reader=names["reader"],
            )

    def _predict(self, data: Dataset) -> Floats:
        blank = np.zeros(len(data), dtype=np.int64)
        users = None
        if isinstance(self._task, RecommenderTask):
            data = with_blank_columns(data, self.schema)
            users = self.schema.users(data) if self._known else blank
        labels = blank if self.schema.classes else blank.astype(np.float32)
        samples = Samples(self.schema.features(data), labels, blank, users, data.records)
        outputs = outputs_of(self._task, self.model, samples)
        return (
            self._task.predicted(outputs) if isinstance(self._task, SchemaTask) else outputs.numpy()
        )

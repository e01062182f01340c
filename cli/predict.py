"""The `predict` command."""

import sys
from pathlib import Path

from fedsieve.cli.console import console
from fedsieve.common.data import read_dataset
from fedsieve.common.errors import InputError
from fedsieve.common.spreadsheet import write_csv
from fedsieve.common.task import outputs_of
from fedsieve.server.saved import SavedModel


def predict(folder: Path, data: Path, out: Path, model_name: str | None) -> None:
    saved = SavedModel.read(folder)
    if not (note := saved.note):
        raise InputError(f"{saved.path} was not written by fedsieve, so its inputs are unknown")
    if note.verdict not in ("passed", "skipped"):
        print(
            f"Warning: this model was not released: its audit was {note.verdict}.", file=sys.stderr
        )
    if out.exists() and out.samefile(data):
        raise InputError(f"--out would overwrite the data in {data}")
    schema = note.data_schema
    model = saved.build(saved.model_name(model_name), schema)
    samples = read_dataset(data, ignore=saved.defaults().get("ignore", ()), labelled=False)
    probabilities = outputs_of(model, schema.features(samples)).softmax(dim=1).numpy()

    header = ["prediction", *(f"p_{name}" for name in schema.classes)]
    write_csv(out, [header, *([schema.classes[p.argmax()], *p.tolist()] for p in probabilities)])
    console.print(f"Wrote {len(samples)} predictions to {out}", soft_wrap=True)

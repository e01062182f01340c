"""The `predict` command."""

import sys
from pathlib import Path

from fedsieve.cli.console import console
from fedsieve.common.data import read_dataset
from fedsieve.common.errors import InputError
from fedsieve.common.files import read_stored
from fedsieve.common.spreadsheet import write_csv
from fedsieve.common.task import MODELS, build_model, outputs_of
from fedsieve.server.model_file import load_weights
from fedsieve.server.records import ModelNote
from fedsieve.server.store import read_summary


def predict(folder: Path, data: Path, out: Path, model_name: str | None) -> None:
    summary = read_summary(folder)
    path = folder / summary.model_file
    note, arrays = read_stored(path, ModelNote)
    if not summary.released:
        print(
            f"Warning: this model was not released: its audit was {note.verdict}.", file=sys.stderr
        )
    if model_name is None and note.model not in MODELS:  # a file must not choose code to run
        raise InputError(f"this run used its own model. To import it, pass --model {note.model}")
    if out.exists() and out.samefile(data):
        raise InputError(f"--out would overwrite the data in {data}")
    schema = note.data_schema
    model = load_weights(build_model(model_name or note.model, schema), arrays, path)
    samples = read_dataset(data, ignore=summary.settings["ignore"], labelled=False)
    probabilities = outputs_of(model, schema.features(samples)).softmax(dim=1).numpy()

    header = ["prediction", *(f"p_{name}" for name in schema.classes)]
    write_csv(out, [header, *([schema.classes[p.argmax()], *p.tolist()] for p in probabilities)])
    console.print(f"Wrote {len(samples)} predictions to {out}", soft_wrap=True)

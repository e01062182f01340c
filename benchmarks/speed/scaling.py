"""Commands and readers at a usual size, and at ten times it."""

import csv
import json
import math
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.csv
import pyarrow.parquet
import soundfile
from PIL import Image
from timing import command, seconds
from torch import nn

from fedsieve.common.data import Schema, read_dataset


def wide(schema):
    """With 40 inputs, ten times the parameters of the built-in MLP."""
    return nn.Sequential(nn.Linear(math.prod(schema.shape), 1280), nn.ReLU(), nn.Linear(1280, 2))


def write_table(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    header = ["amount", "city", "day", "note", "label"]
    rows = [
        [
            round(a, 3),
            f"c{b % 20}",
            f"2026-{1 + b % 12:02}-{1 + b % 28:02}",
            f"a note on w{b}",
            b % 2,
        ]
        for a, b in zip(
            rng.normal(size=count).tolist(), rng.integers(5000, size=count).tolist(), strict=True
        )
    ]
    if path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(header, r, strict=True))) for r in rows))
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in [header, *rows]:
            sheet.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), path)


def write_folder(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    path.mkdir()
    for index in range(count):
        file = path / f"{index % 2}_{index}{path.suffix}"
        if path.suffix == ".png":
            Image.fromarray(rng.integers(255, size=(32, 32, 3), dtype="u1")).save(file)
        else:
            soundfile.write(file, rng.uniform(-1, 1, 8000), 16_000)


def encode(path: Path) -> None:
    data = read_dataset(path)
    Schema.fit(data[:2000], np.unique(data.labels)).encode(data)


def commands(folder: Path) -> None:
    def arrays(count: int, seed: int = 0) -> Path:
        x, path = (
            np.random.default_rng(seed).normal(size=(count, 40)),
            folder / f"{count}-{seed}.npz",
        )
        np.savez(path, x=x.astype("f4"), y=x[:, 0] > 0)
        return path

    usual = {"data": arrays(20_000), "shadow": arrays(5000, 1), "clients": 5, "rounds": 100}
    tenfold = {"data": arrays(200_000), "shadow": arrays(50_000, 1), "clients": 50, "rounds": 1000}
    changes = {"usual": {}} | {key: {key: value} for key, value in tenfold.items()}
    (folder / "once.toml").write_text("audit.cycles = 1")
    for name, change in (changes | {"parameters": {"model": "scaling:wide"}}).items():
        flags = [f"--{key}={value}" for key, value in (usual | change).items()]
        flags += [f"--config={folder / 'once.toml'}", f"--out={folder / name}"]
        print(f"run, {name}: {command('run', *flags, cwd=Path(__file__).parent):.1f} s", flush=True)
    for name, sizes in {"usual": usual, "tenfold": tenfold}.items():
        run, out = folder / "usual", folder / f"out-{name}"
        known = ("--shadow", sizes["shadow"], "--test", arrays(5000, 2))
        times = {
            "predict": command("predict", run, "--data", sizes["data"], "--out", f"{out}.csv"),
            "audit": command("audit", run, *known, "--out", out),
            "report": command("report", run if name == "usual" else folder / "rounds"),
        }
        print(
            f"{name}:",
            ", ".join(f"{key} {value:.1f} s" for key, value in times.items()),
            flush=True,
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for suffix in (".csv", ".jsonl", ".parquet", ".xlsx", ".png", ".wav"):
            write, usual = (
                (write_folder, 500) if suffix in (".png", ".wav") else (write_table, 10_000)
            )
            times = []
            for count in (usual, 10 * usual):
                write(path := Path(name, f"{count}{suffix}"), count)
                times.append(f"{count}: {seconds(partial(encode, path), 0.8):.2f} s")
            print(suffix, *times, flush=True)
        commands(Path(name))

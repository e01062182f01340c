"""Runs a sweep, and writes its results as a CSV file and heat maps."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

from fedsieve.common.settings import LabSettings
from fedsieve.common.storage.files import write_atomically
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.lab.sweep import sweep
from fedsieve.lab.trial import Bench, TrialResult
from fedsieve.report.sweeps import heat_maps


def run_lab(
    settings: LabSettings,
    out: Path,
    jobs: int | None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[TrialResult]:
    torch.set_num_threads(1)  # the workers are forked, which torch's thread pool would not survive
    outcomes = sweep(Bench.read(settings), out, jobs or os.cpu_count() or 1, on_progress)
    write_csv(
        out / "results.csv", [TrialResult.model_fields, *(dict(o).values() for o in outcomes)]
    )
    write_atomically(out / "heatmaps.png", heat_maps(outcomes, settings.partitions))
    return outcomes

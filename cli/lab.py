"""The `lab` command's progress bar and tables."""

from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

from fedsieve.api.sweeping import run_lab
from fedsieve.cli.console import console, print_table
from fedsieve.common.settings import LabSettings
from fedsieve.report.sweeps import SWEEP_NOTE, sweep_table


def show_sweep(settings: LabSettings, out: Path, jobs: int | None) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Trials")

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total, refresh=True)

        outcomes = run_lab(settings, out, jobs, advance)
    for partition in settings.partitions:
        print_table(*sweep_table(outcomes, partition))
    console.print(SWEEP_NOTE, style="dim")
    console.print(f"\nResults    {out / 'results.csv'}\nHeat maps  {out / 'heatmaps.png'}")

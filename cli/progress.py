"""Live progress: a bar on a terminal, and a few plain lines anywhere else. And the report."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fedsieve.cli.console import console
from fedsieve.cli.report import write_report
from fedsieve.cli.wording import audit_line, quality
from fedsieve.server.federation import Event
from fedsieve.server.records import RoundLine

_LINES_PER_CYCLE = 5
_REPORT_SECONDS, _MAX_REPORT_SHARE = 30, 0.03


@contextmanager
def live_progress(rounds: int, folder: Path) -> Iterator[Callable[[Event], None]]:
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("Starting", total=rounds, status="")
    measured, report_due = "", time.monotonic() + _REPORT_SECONDS

    def show(event: Event) -> None:
        nonlocal measured, report_due
        if (start := time.monotonic()) > report_due:
            write_report(folder)
            gc.collect()  # its figures are full of cycles, and would pile up at 7 MiB each
            report_due = start + max(
                _REPORT_SECONDS, (time.monotonic() - start) / _MAX_REPORT_SHARE
            )
        if not isinstance(event, RoundLine):
            console.print(audit_line(event), style="bold", soft_wrap=True)
            measured = ""
            return
        if event.metrics:
            measured = f"{quality(event.metrics, 1)}, "
        suspects = list(event.suspect)
        named = ", ".join(suspects) if len(suspects) <= 3 else f"{len(suspects)} clients"
        cycle, status = f"Cycle {event.cycle + 1}", f"{measured}suspect: {named or 'none'}"
        bar.update(task, description=cycle, completed=event.round, status=status)
        if bar.disable and (rounds - event.round) % max(1, rounds // _LINES_PER_CYCLE) == 0:
            console.print(f"{cycle}, round {event.round}/{rounds}: {status}", soft_wrap=True)

    with bar:
        yield show

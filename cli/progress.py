"""Live progress: a bar on a terminal, and a few plain lines anywhere else."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fedsieve.cli.console import console

if TYPE_CHECKING:
    from fedsieve.server.federation.events import Event, Listener

log = logging.getLogger(__name__)

_LINES_PER_CYCLE = 5


@contextmanager
def live_progress() -> Iterator["Listener"]:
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
    task, measured, rounds = bar.add_task("Starting", status=""), "", 0

    def show(event: "Event") -> None:
        # Not sooner: these need torch, and `run` starts its clients' launcher before that import.
        from fedsieve.report.wording import audit_line, opening_lines, quality
        from fedsieve.server.federation.events import Stage, Started
        from fedsieve.server.run.records import CycleAudit, RoundLine

        nonlocal measured, rounds
        if isinstance(event, Started):
            for line in opening_lines(event):
                log.info("%s", line)
            bar.start()
        elif isinstance(event, Stage):
            rounds, stage = event.rounds, f"Cycle {event.cycle + 1}{', folds' * event.is_folds}"
            bar.update(task, description=stage, total=rounds, completed=event.done, status="")
            if bar.disable and event.is_folds and event.done in (1, rounds // 2):
                console.print(f"{stage}, round {event.done}/{rounds}", soft_wrap=True)
        elif isinstance(event, CycleAudit):
            console.print(audit_line(event), style="bold", soft_wrap=True)
            measured = ""
        elif isinstance(event, RoundLine):
            if event.metrics:
                measured = f"{quality(event.metrics, 1)}, "
            loss = "" if event.loss is None else f"loss {event.loss:.3f}, "
            suspects = list(event.suspect)
            named = ", ".join(suspects) if len(suspects) <= 3 else f"{len(suspects)} clients"
            cycle, status = (
                f"Cycle {event.cycle + 1}",
                f"{measured}{loss}suspect: {named or 'none'}",
            )
            bar.update(task, description=cycle, completed=event.round, status=status)
            if bar.disable and (rounds - event.round) % max(1, rounds // _LINES_PER_CYCLE) == 0:
                console.print(f"{cycle}, round {event.round}/{rounds}: {status}", soft_wrap=True)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()

"""Live progress: a bar on a terminal, and a few plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fedsieve.cli.console import console
from fedsieve.cli.wording import audit_line
from fedsieve.server.federation import Event
from fedsieve.server.records import RoundLine

_LINES_PER_CYCLE = 5


@contextmanager
def live_progress(rounds: int) -> Iterator[Callable[[Event], None]]:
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
    accuracy = ""

    def show(event: Event) -> None:
        nonlocal accuracy
        if not isinstance(event, RoundLine):
            console.print(audit_line(event), style="bold", soft_wrap=True)
            accuracy = ""
            return
        if event.accuracy is not None:
            accuracy = f"accuracy {event.accuracy:.1%}, "
        suspects = list(event.suspect)
        named = ", ".join(suspects) if len(suspects) <= 3 else f"{len(suspects)} clients"
        cycle, status = f"Cycle {event.cycle + 1}", f"{accuracy}suspect: {named or 'none'}"
        bar.update(task, description=cycle, completed=event.round, status=status)
        if bar.disable and (rounds - event.round) % max(1, rounds // _LINES_PER_CYCLE) == 0:
            console.print(f"{cycle}, round {event.round}/{rounds}: {status}", soft_wrap=True)

    with bar:
        yield show

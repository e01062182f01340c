"""Prints what `fedsieve check` finds."""

from rich.table import Table

from fedsieve.api.checking import Checkup
from fedsieve.cli.console import console
from fedsieve.common.errors import printable

_MAX_CLASSES = 20


def show_checkup(found: Checkup) -> None:
    sizes = [f"{name} ({count})" for name, count in found.classes.items()]
    listed = ", ".join(sizes[:_MAX_CLASSES]) + ", …" * (len(sizes) > _MAX_CLASSES)
    label = f"one of {len(sizes)} classes: {listed}" if sizes else "a number to predict"
    console.print(printable(f"{found.samples} samples ({found.kind}). The label is {label}.", 2000))
    if found.columns:
        table = Table("Column", "Read as", "Missing", "Values", box=None, padding=(0, 2, 0, 0))
        for name, kind, missing, values in found.columns:
            table.add_row(
                *map(printable, (name, kind, f"{missing:.1%}" if missing else "", values))
            )
        console.print("", table)
    console.print()
    for warning in found.warnings:
        console.print(printable(warning), style="yellow")
    if not found.warnings:
        console.print("Nothing looks wrong.")

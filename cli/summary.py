"""The closing summary."""

from pathlib import Path

from fedsieve.cli import wording
from fedsieve.cli.console import console, print_table
from fedsieve.cli.report import write_report

NOT_RELEASED = 3
_MAX_CLIENT_ROWS = 12


def close_run(folder: Path) -> int:
    """Write the report, print the summary, and give the exit status."""
    summary = write_report(folder)
    heads, rows = wording.client_table(summary)
    print_table(heads, rows[:_MAX_CLIENT_ROWS])
    console.print(wording.CLIENT_NOTE, style="dim")
    if len(rows) > _MAX_CLIENT_ROWS:
        console.print(f"The report lists {len(rows) - _MAX_CLIENT_ROWS} more clients.")
    if summary.audits:
        print_table(*wording.audit_table(summary))
        console.print(wording.AUDIT_NOTE, style="dim")
        console.print(wording.withdrawal_line(summary))
    headline, *details = wording.verdict_lines(summary)
    colour = "green" if summary.released else "red"
    console.print(f"\nVerdict: {summary.verdict}. {headline}", style=f"bold {colour}")
    for line in details:
        console.print(line)
    console.print(f"\nOn test data  {wording.quality(summary.metrics) or '-'}")
    if summary.verdict != "running":
        console.print(f"Model         {folder / summary.model_file}", soft_wrap=True)
    console.print(f"Report        {folder / 'report.html'}", soft_wrap=True)
    return 0 if summary.released else NOT_RELEASED

"""What a command prints when it ends."""

from pathlib import Path

from fedsieve.cli.console import console, print_table
from fedsieve.report import wording
from fedsieve.server.audit import AuditReport
from fedsieve.server.run.records import Summary

NOT_RELEASED = 3
_MAX_CLIENT_ROWS = 12


def show_summary(summary: Summary, folder: Path) -> int:
    """Give the exit status."""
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


def show_audit(report: AuditReport, out: Path) -> int:
    """Give the exit status."""
    if report.leakage is not None:
        print_table(*wording.figures_table(report))
    if report.classes:
        print_table(*wording.class_table(report))
    colour = "green" if report.verdict == "passed" else "red"
    console.print(f"\nVerdict: {report.verdict}.", style=f"bold {colour}")
    console.print(wording.reason_line(report))
    console.print(f"\nResults  {out}", soft_wrap=True)
    return 0 if report.verdict == "passed" else NOT_RELEASED

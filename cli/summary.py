"""What a command prints when it ends."""

from pathlib import Path

from fedsieve.cli.console import console, print_table
from fedsieve.report import wording
from fedsieve.server.audit import AuditReport
from fedsieve.server.run.records import Summary
from fedsieve.server.run.statement import limits, reason_line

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
        if (cost := wording.cost_table(summary))[1]:
            print_table(cost[0], cost[1][:_MAX_CLIENT_ROWS])
        console.print(wording.withdrawal_line(summary))
    headline, *details = wording.verdict_lines(summary)
    colour = "green" if summary.released else "red"
    console.print(f"\nVerdict: {summary.verdict}. {headline}", style=f"bold {colour}")
    for line in details:
        console.print(line)
    source = "On test data" if summary.has_test_data else "At clients  "
    console.print(f"\n{source}  {wording.quality(summary.metrics) or '-'}")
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
        console.print(wording.CLASS_NOTE, style="dim")
    colour = "green" if report.verdict == "passed" else "red"
    console.print(f"\nVerdict: {report.verdict}.", style=f"bold {colour}")
    console.print(f"{reason_line(report)} Limits: {limits(report)}.")
    console.print(f"\nResults  {out}", soft_wrap=True)
    console.print(f"Report   {out / 'report.html'}", soft_wrap=True)
    return 0 if report.verdict == "passed" else NOT_RELEASED

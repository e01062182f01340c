"""report.html: one offline file."""

import itertools
import json
from importlib.resources import files
from pathlib import Path

import jinja2

from fedsieve.common.storage.files import write_atomically
from fedsieve.report import wording
from fedsieve.report.plots import audit_plot, training_plot
from fedsieve.server.run.records import Summary
from fedsieve.server.run.store import read_rounds, summary_so_far


def write_report(folder: str | Path) -> Summary:
    """Write report.html in a run's `folder`, and give its summary as far as it has come.

    >>> write_report("runs/first").rounds
    5
    """
    folder = Path(folder)
    summary = summary_so_far(folder)
    names = [row[0] for row in wording.client_table(summary)[1]]
    lines = itertools.islice(read_rounds(folder), summary.rounds)
    measured = [audit for audit in summary.audits if audit.roc]
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        summary=summary,
        wording=wording,
        training=training_plot(lines, summary, names) if summary.rounds and names else None,
        leakage=audit_plot(measured) if measured else None,
        settings=json.dumps(summary.settings, indent=2, ensure_ascii=False),
    )
    write_atomically(folder / "report.html", page.encode())
    return summary

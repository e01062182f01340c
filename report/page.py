"""report.html: one offline file."""

import itertools
import json
from pathlib import Path

from fedsieve.common.pages import write_page
from fedsieve.report import wording
from fedsieve.report.plots import audit_plot, training_plot
from fedsieve.server.run.records import SavedAudit, Summary
from fedsieve.server.run.statement import audit_facts, run_facts
from fedsieve.server.run.store import read_rounds, summary_so_far

_AUDIT_HEADLINES = {
    "passed": "The model passed its audit.",
    "leaking": "The model gives away who was in its training data.",
    "inconclusive": "The audit could not show that the model's leakage is low.",
}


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
    write_page(
        folder,
        __package__,
        "page.html",
        summary=summary,
        verdict=summary.verdict,
        statement=run_facts(summary),
        wording=wording,
        training=training_plot(lines, summary, names) if summary.rounds and names else None,
        leakage=audit_plot(min(measured, key=lambda a: a.cycle), measured[-1])
        if measured
        else None,
        settings=json.dumps(summary.settings, indent=2, ensure_ascii=False),
    )
    return summary


def write_audit_report(folder: Path, audit: SavedAudit) -> None:
    """For a model that `fedsieve audit` has judged."""
    known = "given" if audit.prior_source == "counted" else "estimated"
    statement = [
        ("Verdict", audit.verdict),
        ("Date", str(audit.date)),
        ("Software", f"fedsieve {audit.release}"),
        ("Model", f"SHA-256 {audit.sha256}"),
        *audit_facts(audit, audit.settings["audit"]["confidence"], looks=1),
        ("Evidence", f"A shadow set of {audit.sealed} samples, whose membership is {known}."),
    ]
    write_page(
        folder,
        __package__,
        "audit.html",
        audit=audit,
        verdict=audit.verdict,
        headline=_AUDIT_HEADLINES[audit.verdict],
        statement=statement,
        wording=wording,
        leakage=audit_plot(audit, audit) if audit.roc else None,
        settings=json.dumps(audit.settings, indent=2, ensure_ascii=False),
    )

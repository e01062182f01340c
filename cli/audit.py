"""The `audit` command."""

from pathlib import Path
from typing import Any

from fedsieve.cli import wording
from fedsieve.cli.console import console, print_table
from fedsieve.cli.summary import NOT_RELEASED
from fedsieve.common.files import write_atomically
from fedsieve.common.settings import ModelAuditSettings, load_settings
from fedsieve.common.spreadsheet import write_csv
from fedsieve.server.audit import AuditReport
from fedsieve.server.records import SavedAudit
from fedsieve.server.saved import SavedModel, audit_saved
from fedsieve.server.store import check_unused


def audit_model(
    path: Path, out: Path, cache: Path | None, config: Path | None, flags: dict[str, Any]
) -> AuditReport:
    saved = SavedModel.read(path)
    settings = load_settings(ModelAuditSettings, config, flags, saved.defaults())
    saved.check_code({"loss": settings.loss, "reader": settings.reader})
    name = saved.model_name(None if settings.model == "auto" else settings.model)
    settings = settings.model_copy(update={"model": name})
    check_unused(out, resume=False)
    shadow, findings = audit_saved(saved, settings, cache or out / ".references")
    if findings.posteriors is not None:
        posteriors = findings.posteriors[shadow.samples.units.index].tolist()
        rows = zip(shadow.rows.tolist(), posteriors, strict=True)
        write_csv(out / "shadow.csv", [("sample", "posterior"), *rows])
    findings.write_targets(out)
    record = SavedAudit(**dict(findings.report), settings=settings.model_dump(mode="json"))
    write_atomically(out / "audit.json", record.model_dump_json(indent=2).encode())
    return findings.report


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

"""Audits a saved model, and writes what was found."""

import datetime
from pathlib import Path
from typing import Any

from fedsieve.common.protocol.notes import VERSION
from fedsieve.common.settings import ModelAuditSettings, load_settings
from fedsieve.common.storage.files import write_atomically
from fedsieve.common.storage.spreadsheet import write_csv
from fedsieve.report.page import write_audit_report
from fedsieve.server.audit import AuditReport
from fedsieve.server.run.records import SavedAudit
from fedsieve.server.run.saved import SavedModel, audit_saved
from fedsieve.server.run.store import check_unused


def audit_model(
    path: Path, out: Path, cache: Path | None, config: Path | None, flags: dict[str, Any]
) -> AuditReport:
    saved = SavedModel.read(path)
    settings = load_settings(ModelAuditSettings, config, flags, saved.defaults())
    saved.check_code({"task": settings.task, "loss": settings.loss, "reader": settings.reader})
    name = saved.model_name(None if settings.model == "auto" else settings.model)
    settings = settings.model_copy(update={"model": name})
    check_unused(out, resume=False)
    shadow, findings = audit_saved(saved, settings, cache or out / ".references")
    if findings.posteriors is not None:
        posteriors = findings.posteriors[shadow.samples.units.index].tolist()
        rows = zip(shadow.rows.tolist(), posteriors, strict=True)
        write_csv(out / "shadow.csv", [("sample", "posterior"), *rows])
    findings.write_targets(out)
    record = SavedAudit(
        **dict(findings.report),
        date=datetime.date.today(),
        release=VERSION,
        sha256=saved.sha256(),
        settings=settings.model_dump(mode="json"),
    )
    write_audit_report(out, record)
    write_atomically(out / "audit.json", record.model_dump_json(indent=2).encode())
    return findings.report

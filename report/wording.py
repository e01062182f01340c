"""A run's results in plain words, for the terminal and the report alike."""

import math
from collections.abc import Iterator

from fedsieve.common.data.columns import Column
from fedsieve.server.audit import AuditReport
from fedsieve.server.audit.rates import Interval
from fedsieve.server.federation.events import Started
from fedsieve.server.run.records import CycleAudit, Summary

Table = tuple[list[str], list[list[str]]]

_HEADLINES = {
    "passed": "The model passed its audit and is released.",
    "skipped": "The model is released without an audit: its leakage was not measured.",
    "running": "This run has not ended, so no model is released yet.",
    "leaking": "The model gives away who was in its training data, and is not released.",
    "inconclusive": "The audit could not show that leakage is low, so the model is not released.",
}


_METRIC_NAMES = {"accuracy": "accuracy", "auc": "AUC", "f1": "F1", "rmse": "RMSE", "mae": "MAE"}


def metric_name(name: str) -> str:
    return _METRIC_NAMES.get(name, name)


def quality(metrics: dict[str, float] | None, most: int | None = None) -> str:
    shown = list((metrics or {}).items())[:most]
    return ", ".join(f"{metric_name(name)} {_metric(name, value)}" for name, value in shown)


def _metric(name: str, value: float) -> str:
    return f"{value:.1%}" if name == "accuracy" else f"{value:#.3g}"


def opening_lines(start: Started) -> Iterator[str]:
    settings, held, schema = start.settings, start.holdings, start.holdings.schema
    yield (
        f"{settings.clients} clients, of which {settings.faulty} may be hostile. The server holds "
        f"{len(held.shadow.samples)} shadow ({held.shadow.count_of(held.shadow.sealed)} sealed), "
        f"{len(held.anchor)} anchor and {len(held.test)} test samples."
    )
    if columns := list(map(_described, schema.columns)):
        yield f"Columns: {', '.join(columns[:20])}{', …' * (len(columns) > 20)}"
    labels = f"{len(schema.classes)} classes" if schema.classes else "a number"
    per_user = f" Membership is per {schema.user}." if schema.user else ""
    if schema.is_opaque:
        yield f"The task is {settings.task}."
    else:
        yield f"The model is {settings.model}, for {labels}.{per_user}"
    yield f"Writing to {start.folder}"


def _described(column: Column) -> str:
    if column.kind == "category" and column.buckets:
        return f"{column.name} (category: {len(column.categories)} named, the rare ones pooled)"
    return f"{column.name} ({column.kind})"


def verdict_lines(summary: Summary) -> list[str]:
    lines = [_HEADLINES[summary.verdict]]
    if summary.verdict == "running":
        return [*lines, f"It has done {summary.rounds} rounds and {len(summary.audits)} audits."]
    if summary.audits:
        last = summary.audits[-1]
        lines.append(reason_line(last))
        if last.holders_left_out:
            names = ", ".join(last.holders_left_out)
            lines.append(f"Left out as mostly suspect or away: the samples planted at {names}.")
        if last.calls_for_retraining:
            lines.append(
                "Try fewer --rounds, weight decay or a smaller model; or withdraw more, with "
                "audit.cycles and the clients' budget; or set remedy.name to sgld or dp-sgd."
            )
        elif not summary.released and last.statistic != "max":
            lines.append(
                "Try a larger --shadow set, or looser limits: audit.threshold and audit.tail."
            )
    if changed := [f"{c.unknown} at {name}" for name, c in summary.clients.items() if c.unknown]:
        lines.append(f"Rows that changed after a withdrawal are left out: {', '.join(changed)}.")
    if summary.privacy:
        lines.append(summary.privacy)
    if summary.unchanged_rounds:
        lines.append(
            f"{summary.unchanged_rounds} of {summary.rounds} rounds changed nothing: rounds.jsonl "
            "says why."
        )
    return lines


def reason_line(audit: AuditReport) -> str:
    reason = f"{audit.reason[0].upper()}{audit.reason[1:]}. {_limits(audit)}."
    if audit.tail is None:
        return reason
    return (
        f"An attacker who wrongly accuses 1 outsider in 100 finds {audit.tail.value:.1%} of the "
        f"members. {reason}"
    )


def audit_line(audit: CycleAudit) -> str:
    outcome = "passed" if audit.verdict == "passed" else f"failed ({audit.verdict})"
    if audit.leakage is None or audit.tail is None:
        return f"Audit {audit.cycle + 1} {outcome}: {audit.reason}. {_limits(audit)}"
    return (
        f"Audit {audit.cycle + 1} {outcome}: leakage {audit.leakage:.3f}, at most "
        f"{audit.upper:.3f} (limit {audit.threshold:g}); TPR {audit.tail.value:.1%}, at most "
        f"{audit.tail.upper:.1%} (limit {audit.tail_limit:.1%})"
    )


def _limits(audit: AuditReport) -> str:
    limits = f"Limits: {audit.statistic} leakage {audit.threshold:g}"
    if audit.tail_limit is None:
        return limits
    return f"{limits}, and {100 * audit.tail_limit:g}% of members found at 1% false positives"


def audit_table(summary: Summary) -> Table:
    metric = next(iter(summary.audits[0].metrics or {}))
    heads = [
        "Audit",
        "Accuracy" if metric == "accuracy" else f"Test {metric_name(metric)}",
        "Prior",
        "Leakage",
        "Bounds",
        "Chance",
        "AUC",
        "TPR",
        "Verdict",
    ]
    return heads, [
        [
            str(audit.cycle + 1),
            _metric(metric, (audit.metrics or {}).get(metric, math.nan)),
            _number(audit.prior, ".2f"),
            _number(audit.leakage),
            "-" if audit.lower is None else f"{audit.lower:.3f}-{audit.upper:.3f}",
            _number(audit.chance),
            _number(audit.auc.value if audit.auc else None),
            _number(audit.tail.value if audit.tail else None, ".1%"),
            audit.verdict,
        ]
        for audit in summary.audits
    ]


def figures_table(audit: AuditReport) -> Table:
    """All that one audit measured."""
    bounds = f"{_number(audit.lower)} to {_number(audit.upper)}"
    rows = [
        [f"Prior ({audit.prior_source})", _number(audit.prior), "", ""],
        [f"Leakage ({audit.statistic})", _number(audit.leakage), bounds, _number(audit.chance)],
        *(
            [f"  {name} |P − α|", _number(value), "", ""]
            for name, value in audit.statistics.items()
        ),
        ["Leakage of remaining members", _number(audit.remaining_leakage), "", ""],
        ["AUC", *_interval(audit.auc, ".3f"), "0.500"],
        *(
            [
                f"TPR at {float(rate):.1%} false positives",
                *_interval(found, ".1%"),
                f"{float(rate):.1%}",
            ]
            for rate, found in audit.true_positives.items()
        ),
        ["Calibration error", _number(audit.calibration_error), "", ""],
    ]
    return ["Figure", "Value", "Interval", "Chance"], [row for row in rows if row[1] != "-"]


def class_table(audit: AuditReport) -> Table:
    """The leakiest classes come first."""
    return ["Class", "Members", "Others", "Leakage", "AUC", "Interval", "TPR"], [
        [
            *(name, str(c.members), str(c.others), _number(c.leakage)),
            *(*_interval(c.auc, ".3f"), f"{c.true_positives:.1%}"),
        ]
        for name, c in sorted(audit.classes.items(), key=lambda item: -item[1].leakage)
    ]


def _number(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def _interval(found: Interval | None, style: str) -> tuple[str, str]:
    if found is None:
        return "-", ""
    return format(found.value, style), f"{found.lower:{style}} to {found.upper:{style}}"


def client_table(summary: Summary) -> Table:
    """The most suspect clients come first."""
    heads = [
        "Client",
        "Samples",
        "Withdrawn",
        "Rejected",
        "Missing",
        "Suspect",
        "TPR",
        "Mostly as",
    ]
    rows = []
    for name, c in sorted(
        summary.clients.items(), key=lambda item: item[1].trusted - item[1].asked
    ):
        counts = (c.rejected, c.missing, c.suspect)
        shares = [f"{count / max(1, c.asked):.1%}" for count in counts]
        reason = max(c.reasons, key=c.reasons.__getitem__, default="")
        rows.append(
            [name, str(c.samples), str(c.withdrawn), *shares, _number(c.found, ".1%"), reason]
        )
    return heads, rows


CLIENT_NOTE = (
    "Shares are of the rounds since a client joined, or those for which it was drawn. TPR is for "
    "its own samples, as it reports it."
)
AUDIT_NOTE = (
    "Leakage is |P − α| on the sealed shadow samples. Chance is what a model with no leak can "
    "show. AUC is the attack's, and TPR the share of members found at 1% false positives."
)


def withdrawal_line(summary: Summary) -> str:
    own = sum(client.withdrawn for client in summary.clients.values())
    total = sum(client.samples for client in summary.clients.values())
    out = sum(audit.shadow_withdrawn for audit in summary.audits)
    admitted = sum(audit.shadow_admitted for audit in summary.audits)
    return (
        f"The clients withdrew {own} of their {total} samples. The server withdrew {out} shadow "
        f"samples and admitted {admitted}."
    )

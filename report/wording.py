"""A run's results in plain words, for the terminal and the report alike."""

from collections.abc import Iterator

from fedsieve.common.data.columns import Column
from fedsieve.common.pages import metric_name, metric_text
from fedsieve.server.audit import AuditReport
from fedsieve.server.audit.combined import named
from fedsieve.server.audit.rates import Interval
from fedsieve.server.federation.events import Started
from fedsieve.server.run.records import CycleAudit, Summary
from fedsieve.server.run.statement import HEADLINES, limits, reason_line, remedy_words, run_facts

Table = tuple[list[str], list[list[str]]]


def quality(metrics: dict[str, float] | None, most: int | None = None) -> str:
    shown = list((metrics or {}).items())[:most]
    return ", ".join(f"{metric_name(name)} {metric_text(name, value)}" for name, value in shown)


def tested_on(summary: Summary) -> str:
    return "test data" if summary.has_test_data else "the clients' unseen samples"


def opening_lines(start: Started) -> Iterator[str]:
    settings, held, schema = start.settings, start.holdings, start.holdings.schema
    sizes = {
        f"shadow ({held.shadow.count_of(held.shadow.sealed)} sealed)": len(held.shadow.samples),
        "anchor": len(held.anchor),
        "test": len(held.test),
    }
    parts = ", ".join(f"{size} {role}" for role, size in sizes.items() if size)
    yield (
        f"{settings.clients} clients, of which {settings.faulty} may be hostile. The server holds "
        f"{parts or 'no'} samples."
    )
    if not held.anchor and settings.faulty:
        yield "With no anchor, a hostile client is harder to tell from one with unlike data."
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
    lines = [HEADLINES[summary.verdict]]
    if summary.verdict == "running":
        return [*lines, f"It has done {summary.rounds} rounds and {len(summary.audits)} audits."]
    if summary.audits:
        last = summary.audits[-1]
        lines.append(f"{reason_line(last)} Limits: {limits(last)}.")
        if last.holders_left_out:
            names = named(last.holders_left_out)
            lines.append(f"Left out of the pooled figures, as mostly suspect or away: {names}.")
        if risky := last.standing("at risk"):
            lines.append(
                f"Over a limit, though their samples are too few to prove it: {named(risky)}."
            )
        lines += _remedy_lines(summary)
        if not summary.released and last.needed:
            lines.append("Try more data, or looser limits: audit.threshold and audit.tail.")
        elif not summary.released and last.calls_for_retraining and not last.is_cleared:
            lines.append(
                "Try fewer --rounds, weight decay or a smaller model; or more audit.cycles; or "
                "set remedy.name to auto or dp-sgd."
            )
    if (decision := summary.decision) and decision.threshold != 0.5:
        lines.append(
            f"The second class is predicted above a probability of {decision.threshold:g}."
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


def _remedy_lines(summary: Summary) -> Iterator[str]:
    first, last = _first_and_last(summary)
    if first is last:
        return
    yield f"Remedies: {dict(run_facts(summary))['Remedies']}."
    if first.metrics and last.metrics:
        changes = (
            f"{metric_name(name)} {metric_text(name, before)} to "
            f"{metric_text(name, last.metrics.get(name))}"
            for name, before in first.metrics.items()
        )
        yield f"They took {', '.join(changes)}."


def _first_and_last(summary: Summary) -> tuple[CycleAudit, CycleAudit]:
    return min(summary.audits, key=lambda audit: audit.cycle), summary.audits[-1]


def cost_table(summary: Summary) -> Table:
    """What the remedies did to each class. Those that lost most come first."""
    first, last = _first_and_last(summary)
    names = [] if first is last else [name for name in first.risk if name in last.risk]
    names.sort(key=lambda name: last.recall.get(name, 0) - first.recall.get(name, 0))
    return ["Class", "Recall before", "After", "Mean risk before", "After"], [
        [
            name,
            *(
                _number(s.get(name), ".1%")
                for s in (first.recall, last.recall, first.risk, last.risk)
            ),
        ]
        for name in names
    ]


def audit_line(audit: CycleAudit) -> str:
    outcome = "passed" if audit.verdict == "passed" else f"failed ({audit.verdict})"
    if audit.leakage is None or audit.tail is None:
        return f"Audit {audit.cycle + 1} {outcome}: {audit.reason}."
    flagged = audit.standing("at risk", "over") if audit.is_cleared else []
    return (
        f"Audit {audit.cycle + 1} {outcome}: leakage {audit.leakage:.3f}, at most "
        f"{audit.upper:.3f} (limit {audit.threshold:g}); TPR {audit.tail.value:.1%}, at most "
        f"{audit.tail.upper:.1%} (limit {audit.tail_limit:.1%})"
        + (f"; over a limit by itself: {named(flagged)}" if flagged else "")
    )


def audit_table(summary: Summary) -> Table:
    metric = next(iter(summary.audits[0].metrics or {"quality": 0}))
    name = metric_name(metric)
    heads = ["Audit", "Remedy", name[0].upper() + name[1:], "Leakage", "At most"]
    return [*heads, "TPR", "At most", "Verdict"], [
        [
            str(audit.cycle + 1) + "*" * (audit is summary.audits[-1] and len(summary.audits) > 1),
            remedy_words(audit.remedy),
            metric_text(metric, (audit.metrics or {}).get(metric)),
            _number(audit.leakage),
            _number(audit.upper),
            _number(audit.tail.value if audit.tail else None, ".1%"),
            _number(audit.tail.upper if audit.tail else None, ".1%"),
            audit.verdict,
        ]
        for audit in sorted(summary.audits, key=lambda audit: audit.cycle)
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
    return ["Class", "Members", "Others", "Leakage", "AUC", "Interval", "TPR", "FPR"], [
        [
            *(name, str(c.members), str(c.others), _number(c.leakage)),
            *(*_interval(c.auc, ".3f"), f"{c.true_positives:.1%}"),
            _number(c.false_positives, ".1%"),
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
    "its own samples, from the counts that it reports."
)
AUDIT_NOTE = (
    "Each row has the figures of the evidence that decided it. Leakage is how far the model moves "
    "a guess at membership. TPR is the share of members found at 1% false positives. A star marks "
    "the model that the run ended with."
)
CLASS_NOTE = (
    "On the shadow set, at one cut for all classes. A class gives its members away only as far as "
    "its TPR is above its own false-positive rate (FPR). The limit is for all classes together."
)


def withdrawal_line(summary: Summary) -> str:
    own = sum(client.withdrawn for client in summary.clients.values())
    total = sum(client.samples for client in summary.clients.values())
    out = sum(audit.shadow_withdrawn for audit in summary.audits)
    admitted = sum(audit.shadow_admitted for audit in summary.audits)
    shadow = f" The server withdrew {out} shadow samples and admitted {admitted}."
    return f"The clients withdrew {own} of their {total} samples.{shadow * bool(out or admitted)}"

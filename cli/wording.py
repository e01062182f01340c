"""A run's results in plain words, for the terminal and the report alike."""

from fedsieve.server.records import CycleAudit, Summary

Table = tuple[list[str], list[list[str]]]

_HEADLINES = {
    "passed": "The model passed its audit and is released.",
    "skipped": "The model is released without an audit: its leakage was not measured.",
    "leaking": "The model gives away who was in its training data, and is not released.",
    "inconclusive": "The audit could not show that leakage is low, so the model is not released.",
}


def verdict_lines(summary: Summary) -> list[str]:
    lines = [_HEADLINES[summary.verdict]]
    if summary.audits:
        last = summary.audits[-1]
        confidence = summary.settings["audit"]["confidence"]
        lines.append(
            f"{last.reason[0].upper()}{last.reason[1:]} (threshold {last.threshold:g} on the "
            f"{last.statistic} leakage, at {100 * confidence:g}% confidence)."
        )
        if last.holders_left_out:
            names = ", ".join(last.holders_left_out)
            lines.append(f"Left out as mostly suspect or away: the samples planted at {names}.")
        if last.calls_for_retraining:
            lines.append(
                "Try fewer --rounds, weight decay or a smaller model; or withdraw more, with "
                "audit.withdraw, audit.cycles and the clients' budget."
            )
        elif not summary.released:
            lines.append(
                "Try a larger --shadow set, or set an audit.threshold that its size allows."
            )
    if summary.unchanged_rounds:
        lines.append(
            f"{summary.unchanged_rounds} of {summary.rounds} rounds changed nothing: rounds.jsonl "
            "says why."
        )
    return lines


def audit_line(audit: CycleAudit) -> str:
    outcome = "passed" if audit.verdict == "passed" else f"failed ({audit.verdict})"
    if audit.leakage is None:
        return f"Audit {audit.cycle + 1} {outcome}: {audit.reason}"
    return (
        f"Audit {audit.cycle + 1} {outcome}: leakage {audit.leakage:.3f}, at most "
        f"{audit.upper:.3f}; threshold {audit.threshold:g}"
    )


def audit_table(summary: Summary) -> Table:
    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.3f}"

    heads = ["Audit", "Accuracy", "Prior", "Leakage", "Bounds", "Chance", "Remaining", "Verdict"]
    return heads, [
        [
            str(audit.cycle + 1),
            f"{audit.accuracy:.1%}",
            number(audit.prior),
            number(audit.leakage),
            "-" if audit.lower is None else f"{audit.lower:.3f}-{audit.upper:.3f}",
            number(audit.chance),
            number(audit.remaining_leakage),
            audit.verdict,
        ]
        for audit in summary.audits
    ]


def client_table(summary: Summary) -> Table:
    """The most suspect clients come first."""
    heads = ["Client", "Samples", "Withdrawn", "Rejected", "Missing", "Suspect", "Mostly as"]
    rows = []
    for name, c in sorted(
        summary.clients.items(), key=lambda item: item[1].trusted - item[1].asked
    ):
        counts = (c.rejected, c.missing, c.suspect)
        shares = [f"{count / max(1, c.asked):.1%}" for count in counts]
        reason = max(c.reasons, key=c.reasons.__getitem__, default="")
        rows.append([name, str(c.samples), str(c.withdrawn), *shares, reason])
    return heads, rows


CLIENT_NOTE = "Shares are of the rounds in which a client was asked."
AUDIT_NOTE = (
    "Leakage is |P − α| on the sealed shadow samples. Chance is what a model with no leak can "
    "show. Remaining counts only the members that were not withdrawn."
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

"""A run's verdict in words, as the server's report and every client's give it."""

from collections.abc import Callable

from fedsieve.server.audit import AuditReport
from fedsieve.server.audit.combined import Source, named
from fedsieve.server.run.records import Remedy, Summary

Facts = list[tuple[str, str]]
Naming = Callable[[list[str]], str]

HEADLINES = {
    "passed": "The model passed its audit and is released.",
    "skipped": "The model is released without an audit: its leakage was not measured.",
    "running": "This run has not ended, so no model is released yet.",
    "leaking": "The model gives away who was in its training data, and is not released.",
    "inconclusive": "The audit could not show that leakage is low, so the model is not released.",
}
SOURCES: dict[Source, str] = {
    "shadow": "The server's shadow set, of which a part was trained on",
    "holdout": "The clients' own samples, against a holdout that was never trained on",
    "folds": "The clients' own samples, in models that were trained alike with and without each",
}
_STANDINGS = {
    "clear": "Its own figures give no sign of being over the limits.",
    "at risk": "Its own figures are over a limit, though the samples are too few to prove it.",
    "over": "Its own figures are over the limits.",
}


def counted(clients: list[str]) -> str:
    return f"{len(clients)} of the clients"


def run_facts(summary: Summary, who: Naming = named) -> Facts:
    """With `counted`, they are fit for a client, who must not learn whose data stands out."""
    facts = [
        ("Verdict", summary.verdict),
        ("Date", str(summary.date or "not recorded")),
        ("Software", f"fedsieve {summary.release or 'before 0.3.0'}"),
        ("Model", f"{summary.model_file}, SHA-256 {summary.sha256 or 'not recorded'}"),
    ]
    if summary.settings.get("public_weights"):
        facts.append(("First weights", "Declared public by whoever ran the server."))
    elif summary.plan and summary.plan.origin:
        facts.append(("First weights", f"The model with SHA-256 {summary.plan.origin.sha256}"))
    if not summary.audits:
        return facts
    last, audit = summary.audits[-1], summary.settings["audit"]
    if over := last.standing("over"):
        last = last.model_copy(update={"reason": last.reason.replace(named(over), who(over))})
    facts += audit_facts(last, audit["confidence"], audit["cycles"])
    for source, found in last.sources.items():
        text = f"{found.reason}."
        if found.tail:
            text = (
                f"{found.verdict}, on {found.sealed} scores. Leakage {found.leakage:.3f}, at most "
                f"{found.upper:.3f}. Found {found.tail.value:.1%}, at most {found.tail.upper:.1%}."
            )
        facts.append(("Evidence", f"{SOURCES[source]}: {text}"))
    if not last.sources:
        facts.append(("Evidence", f"{SOURCES['shadow']}. The clients' own data was not measured."))
    elif absent := [n for n in summary.clients if n not in (*last.clients, *last.remedy.left_out)]:
        facts.append(
            ("Not measured", f"The data of {who(absent)}: away, suspect, or too few samples.")
        )
    withdrawn = sum(client.withdrawn for client in summary.clients.values())
    remedy = remedy_words(last.remedy.model_copy(update={"withdraw": 0}), who)
    steps = [f"{withdrawn} samples withdrawn"] * bool(withdrawn) + [remedy] * (remedy != "none")
    if (name := summary.settings.get("remedy", {}).get("name")) in ("sgld", "dp-sgd"):
        steps.append(name)
    return [*facts, ("Remedies", "; ".join(steps) or "none")]


def audit_facts(audit: AuditReport, confidence: float, looks: int) -> Facts:
    together = f", over up to {looks} audits together" if looks > 1 else ""
    return [
        ("Reason", reason_line(audit)),
        ("Limits", f"{limits(audit)}, with {confidence:.0%} confidence{together}."),
    ]


def client_facts(summary: Summary, name: str) -> Facts:
    """What concerns one client. The others are not shown it."""
    if not summary.audits:
        return [("Leakage", "It was not measured.")]
    last = summary.audits[-1]
    if name in last.remedy.left_out:
        return [
            ("Left out", "Its data stayed over the limits, so this model was trained without it.")
        ]
    if not (own := last.clients.get(name)):
        return [
            (
                "Leakage",
                "It was not measured: this client was away or suspect, or has too few samples.",
            )
        ]
    return [
        (
            "Found",
            f"An attacker who wrongly accuses 1 outsider in 100 finds {own.found:.1%} of this "
            f"client's members (at least {own.found_lower:.1%}). Chance is 1%.",
        ),
        ("Leakage", f"{own.leakage:.3f} (at least {own.lower:.3f})."),
        ("Evidence", f"{own.members} scores of members, and {own.others} of others."),
        ("Standing", _STANDINGS[own.standing]),
    ]


def remedy_words(remedy: Remedy, who: Naming = named) -> str:
    at = f" at {who(remedy.withdraw_at)}" if remedy.withdraw_at else ""
    steps = {
        f"withdrawing {remedy.withdraw:.0%}{at}": remedy.withdraw,
        f"clipping and noise ({remedy.noise:.2g})": remedy.noise,
        "a linear model": remedy.is_linear,
        f"bounded losses ({remedy.bound:g})": remedy.bound,
        f"bounded losses at {who(remedy.bound_at)}": remedy.bound_at,
        f"leaving out {who(remedy.left_out)}": remedy.left_out,
    }
    return ", ".join(words for words, is_used in steps.items() if is_used) or "none"


def reason_line(audit: AuditReport) -> str:
    reason = f"{audit.reason[0].upper()}{audit.reason[1:]}."
    if audit.tail is None:
        return reason
    return (
        f"An attacker who wrongly accuses 1 outsider in 100 finds {audit.tail.value:.1%} of the "
        f"members. {reason}"
    )


def limits(audit: AuditReport) -> str:
    text = f"{audit.statistic} leakage {audit.threshold:g}"
    if audit.tail_limit is None:
        return text
    return f"{text}, and {100 * audit.tail_limit:g}% of members found at 1% false positives"

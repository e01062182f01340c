"""One verdict over all the evidence."""

from typing import Literal

from pydantic import BaseModel

from fedsieve.server.audit.clients import ClientLeakage
from fedsieve.server.audit.rates import TAIL, Interval
from fedsieve.server.audit.verdict import AuditReport, Bounds, Verdict

Source = Literal["shadow", "holdout", "folds"]

_SEVERITY = {"passed": 0, "inconclusive": 1, "leaking": 2}
_MAX_NAMED = 5
_OUTCOME = {"verdict", "reason", "needed"}
_FIGURES = {*Bounds.model_fields, "prior", "prior_source", "sealed", "auc", "true_positives", "roc"}


class SourceReport(BaseModel):
    verdict: Verdict
    reason: str
    sealed: int
    leakage: float | None
    lower: float | None
    upper: float | None
    tail: Interval | None


class CombinedReport(AuditReport):
    """Its own figures are those of the source that decided the verdict, if it has any."""

    decided_by: Source = "shadow"
    sources: dict[Source, SourceReport] = {}
    clients: dict[str, ClientLeakage] = {}
    is_cleared: bool = False
    """Whether the pooled evidence passed, so that only single clients can stand in the way."""

    def standing(self, *kinds: str) -> list[str]:
        return [name for name, found in self.clients.items() if found.standing in kinds]

    @property
    def excess(self) -> float:
        """How many times the figures must shrink for their upper bounds to meet the limits."""
        if self.leakage is None or self.upper is None or not self.tail or not self.tail_limit:
            return 1
        room = self.threshold - (self.upper - self.leakage)
        tail_room = self.tail_limit - (self.tail.upper - self.tail.value) - TAIL
        return max(self.leakage / max(room, 1e-3), (self.tail.value - TAIL) / max(tail_room, 1e-3))


def combine(
    shadow: AuditReport | None,
    source: Source,
    pooled: AuditReport,
    clients: dict[str, ClientLeakage],
    doubt: str | None,
) -> CombinedReport:
    """Only the clients' own data can pass a model. The shadow set can still hold it back.

    `doubt` says why no measurement can be believed to show a low leakage, if that is so.
    """
    reports: dict[Source, AuditReport] = {"shadow": shadow} if shadow else {}
    reports[source] = pooled
    # A shadow set that is too small to decide, and shows nothing, is no reason to withhold.
    heard = [
        name
        for name, report in reports.items()
        if name == source or report.verdict == "passed" or report.shows_a_leak
    ]

    def severity(name: Source) -> tuple[int, float]:
        report = reports[name]
        return _SEVERITY[report.verdict], (report.upper or 0) * (report.verdict == "passed")

    deciding = max(heard, key=severity)
    taken = _OUTCOME if reports[deciding].tail is None else _OUTCOME | _FIGURES
    figures = {key: getattr(reports[deciding], key) for key in taken}
    combined = CombinedReport(
        **dict(shadow or pooled) | figures,
        decided_by=deciding,
        sources={name: SourceReport(**dict(report)) for name, report in reports.items()},
        clients=clients,
        is_cleared=not doubt and reports[deciding].verdict == "passed",
    )
    if doubt and combined.verdict != "leaking":
        combined.verdict, combined.reason, combined.needed = "inconclusive", doubt, None
    if combined.verdict != "leaking" and (over := combined.standing("over")):
        combined.verdict, combined.reason = "leaking", f"it gives away the data of {named(over)}"
    return combined


def named(clients: list[str]) -> str:
    return ", ".join(clients) if len(clients) <= _MAX_NAMED else f"{len(clients)} clients"

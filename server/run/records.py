"""What a run stores about itself. docs/files.md describes the formats."""

import datetime
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from fedsieve.common.protocol.notes import ClientCounts, Plan
from fedsieve.common.settings import Method
from fedsieve.common.storage.files import FORMAT
from fedsieve.common.storage.model_file import MODEL, RELEASED, RunVerdict
from fedsieve.common.task.decision import Decision
from fedsieve.server.audit import AuditReport
from fedsieve.server.audit.combined import CombinedReport
from fedsieve.server.audit.prior import Estimate
from fedsieve.server.strategy.judge import RoundReport


class Manifest(BaseModel):
    """run.json: what must stay the same when a run is resumed."""

    format: int = FORMAT
    run: str
    settings: dict[str, Any]
    data: dict[str, str]

    @property
    def public_settings(self) -> dict[str, Any]:
        """Less the seed, from which `run` makes its secret."""
        return {key: value for key, value in self.settings.items() if key != "seed"}


class Measured(BaseModel):
    """A model's quality on the test data."""

    metrics: dict[str, float] | None = None
    """The first is the one to go by."""
    accuracy: float | None = None
    """For a classifier. Format 1 had no other metric."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.metrics:
            self.accuracy = self.metrics.get("accuracy")
        elif self.accuracy is not None:
            self.metrics = {"accuracy": self.accuracy}
        return self


class RoundLine(Measured, RoundReport):
    """A line of rounds.jsonl."""

    format: int = FORMAT
    reported: dict[str, dict[str, Any]] | None = None
    """For an app of one's own: its clients' aggregated metrics, under `train` and `evaluate`."""


class Tally(BaseModel):
    """How many rounds went each way for one client."""

    trusted: int = 0
    suspect: int = 0
    reasons: dict[str, int] = {}
    """The suspect rounds, by reason."""
    rejected: int = 0
    missing: int = 0

    @property
    def asked(self) -> int:
        return self.trusted + self.suspect + self.rejected + self.missing


def count_round(tallies: dict[str, Tally], report: RoundReport) -> None:
    for outcome in ("trusted", "suspect", "rejected", "missing"):
        for name in getattr(report, outcome):
            tally = tallies.get(name) or tallies.setdefault(name, Tally())
            setattr(tally, outcome, getattr(tally, outcome) + 1)
    for name, reason in report.suspect.items():
        tallies[name].reasons[reason] = tallies[name].reasons.get(reason, 0) + 1


class ClientSummary(Tally):
    samples: int
    withdrawn: int
    unknown: int = 0
    spared: int = 0
    found: float | None = None
    epsilon: float | None = None


class Remedy(BaseModel):
    """What is done about leakage in one cycle. Only withdrawal lasts into later ones by itself."""

    withdraw: float = 0
    """The share that clients are asked to withdraw before it."""
    withdraw_at: list[str] = []
    """Who is asked. By default, everyone."""
    bound: float = 0
    noise: float = 0
    """The noise in the weights, as a multiple of the most that one sample can move them."""
    is_linear: bool = False
    """Whether `linear` is trained in place of the model, since noise harms it less."""
    bound_at: list[str] = []
    """Clients who bound their losses, whatever the others do."""
    left_out: list[str] = []


class CycleAudit(Measured, CombinedReport):
    """The audit of one cycle's model."""

    cycle: int
    remedy: Remedy = Remedy()
    method: Method | None = None
    """How it was trained, with the remedy. Its seed is left out."""
    decision: Decision = Decision()
    recall: dict[str, float] = {}
    risk: dict[str, float] = {}
    """By class, on the same data as the metrics: the mean predicted probability."""
    merit: float = 0
    """By which remedies are compared."""
    skill: float | None = None
    """From 0 for a blind guess to 1. None for a `Task`, whose metrics are its own."""
    shadow_withdrawn: int = 0
    shadow_admitted: int = 0
    """The server's own changes after this audit."""


class SavedAudit(AuditReport):
    """audit.json, from `fedsieve audit`."""

    format: int = FORMAT
    date: datetime.date | None = None
    release: str | None = None
    sha256: str | None = None
    settings: dict[str, Any]


class Progress(BaseModel):
    """The part of a checkpoint that is not tensors."""

    cycle: int = 0
    round: int = 0
    """How many of this cycle's rounds are done."""
    frozen: dict[str, str] | None = None
    """The hashes of the frozen weights, which no checkpoint holds."""
    holders: list[str] = []
    plan: Plan | None = None
    remedy: Remedy = Remedy()
    """This cycle's."""
    planted_each: int = 0
    units: int = 0
    samples: int = 0
    usual_size: int = 0
    """These four are as the plan found them: all clients' totals, and the largest certain size."""
    stop_at: int | None = None
    """The round after which the first cycle's holdouts fared worse, if they did."""
    gradient_norm: float | None = None
    linear_norm: float | None = None
    class_rates: list[float] = []
    classes_are_shared: bool = False
    """These four are from the first audit. Shared classes have about the same rates everywhere."""
    tallies: dict[str, Tally] = {}
    cycle_tallies: dict[str, Tally] = {}
    unchanged_rounds: int = 0
    counts: dict[str, ClientCounts] = Field(
        {}, validation_alias=AliasChoices("counts", "standings")
    )
    """The latest from each client that has joined. Formats 1 and 2 had the other name."""
    fewest_samples: dict[str, int] = {}
    """The lowest count that each client has reported, on which its ε rests."""
    audits: list[CycleAudit] = []
    estimate: Estimate | None = None
    rounds_bytes: int = 0
    """The length of rounds.jsonl at this point."""
    training: Any = None
    """The strategy's state and the draws so far, as `split_state` gives them."""

    earlier_rounds: int = 0
    """In all the cycles before this one."""

    def sizes(self) -> dict[str, int]:
        """How many samples each client trains on, by its own word."""
        return {
            name: max(1, told.samples - told.unknown - told.spared)
            + self.planted_each * (name in self.holders)
            for name, told in self.counts.items()
        }

    def client_summaries(self, epsilons: dict[str, float]) -> dict[str, ClientSummary]:
        audited = self.audits[-1].clients if self.audits else {}
        return {
            name: ClientSummary(
                **dict(self.tallies.get(name, Tally())),
                samples=told.samples,
                withdrawn=sum(told.withdrawn),
                unknown=told.unknown,
                spared=told.spared,
                found=audited[name].found if name in audited else None,
                epsilon=epsilons.get(name),
            )
            for name, told in sorted(self.counts.items())
        }


class Summary(Measured):
    """A run's result, as summary.json holds it. docs/files.md explains each key.

    >>> summary = Summary.model_validate_json(open("runs/first/summary.json").read())
    >>> summary.released, summary.model_file
    (True, 'model.safetensors')
    """

    format: int = FORMAT
    verdict: RunVerdict | Literal["running"]
    """It is stored only once the run has ended, and so never as running."""
    audits: list[CycleAudit]
    """The last is that of the model that the run ended with."""
    clients: dict[str, ClientSummary]
    rounds: int
    unchanged_rounds: int
    privacy: str | None = None
    """With DP-SGD: what ε is claimed, or why none is."""
    has_test_data: bool = True
    """If not, the metrics are the clients', on samples that the model did not see."""
    date: datetime.date | None = None
    release: str | None = None
    sha256: str | None = None
    """Of the model's file. Formats 1 and 2 had none of these three."""
    plan: Plan | None = None
    decision: Decision | None = None
    """For two classes."""
    settings: dict[str, Any]

    @property
    def released(self) -> bool:
        return self.verdict in RELEASED

    @property
    def model_file(self) -> str:
        return MODEL if self.released else "unreleased.safetensors"

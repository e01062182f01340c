"""The part of each message that is not arrays."""

from importlib.metadata import version
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from fedsieve.common.data import Schema
from fedsieve.common.membership.ranks import RankCounts
from fedsieve.common.protocol.messages import MAX_FOLD_MODELS, RunId
from fedsieve.common.scores import distribution_error, likelihood_ratio
from fedsieve.common.settings import Method, SchemaSettings, Treatment
from fedsieve.common.storage.model_file import ModelNote
from fedsieve.common.task.decision import Advice, Decision
from fedsieve.common.task.quality import MAX_CLASSES, Quality

VERSION = version("fedsieve")
_MOST_HELD_OUT = 1000

Count = Annotated[int, Field(ge=0, lt=2**40)]
_Norm = Annotated[float, Field(ge=1e-9, le=1e9)]
ClientScore = Literal["ratio", "difference"]
CLIENT_SCORES = {"ratio": likelihood_ratio, "difference": distribution_error}


class Versioned(BaseModel):
    """The part of a first message that every release can read."""

    version: str = VERSION


class Survey(Versioned):
    """Asks a client for the `Schema` of its own data. The settings name no code."""

    settings: SchemaSettings


class Offer(Versioned):
    """What a client must agree with to join. It describes the task, and holds no code.

    A client that cannot build some frozen weights itself answers with the error `LACKS_FROZEN`, and
    a 0 or 1 for each. It is then offered the run again, with those that it lacks as its arrays.
    """

    run: RunId
    model: str
    loss: str = "auto"
    tensors: dict[str, str]
    data_schema: Schema
    frozen: dict[str, str] = {}
    """The hash of each frozen weight."""


class Origin(BaseModel):
    """The released model that a run starts from."""

    sha256: str
    passed: bool
    clients: list[str] | None = None
    """Who trained it, if that is known. A client hears only of itself."""


class Plan(BaseModel):
    """How the clients' own data is measured. It is settled before the first round."""

    is_audited: bool = False
    holdout: float = Field(0, ge=0, le=0.5)
    """The share that a client holds out, unless it cross-validates."""
    folds: int = Field(0, ge=0, le=4)
    repeats: int = Field(0, ge=0, le=MAX_FOLD_MODELS // 4)
    """Fold model i leaves out fold i mod `folds` of the repeat i ÷ `folds`."""
    cross_validates: bool = False
    """Whether the fold models are themselves judged, or are only references for the holdouts."""
    origin: Origin | None = None

    @property
    def fold_models(self) -> int:
        return self.folds * self.repeats

    def share_held_out(self, units: int) -> float:
        return min(self.holdout, _MOST_HELD_OUT / max(1, units))


class Scoring(BaseModel):
    """For a message with models to score with.

    Its arrays hold the weights `trained/*` and `reference-I/*`. Those are the plan's fold models,
    or else the server's, and `seen/*` then says which of them saw the client's planted samples.
    """

    run: RunId
    references: NonNegativeInt = 0
    plan: Plan = Plan()
    score: ClientScore = "ratio"


class Revision(Scoring):
    """A change of membership and training. Number 0 plants; number c comes before cycle c.

    Its arrays also hold `admit/*` (shadow samples), `withdraw` (keys of planted samples) and
    `withdraw-records` (hashes of shadow samples that the client may own).
    """

    number: NonNegativeInt
    share: float = Field(0, ge=0, le=1)
    treatment: Treatment = Treatment()
    is_linear: bool = False
    """Whether the next cycle trains `linear` in place of the offered model."""


class Assessment(Scoring):
    """Asks for a `ClientReport` on one cycle's model, a `Validation`, or the `Shifts` it needs."""

    cycle: NonNegativeInt
    wants_norm: bool = False
    wants_linear_norm: bool = False
    decision: Decision = Decision()


class Validation(BaseModel):
    """How a model fares on a client's unseen samples, if they are enough to hide each one."""

    samples: Count = 0
    loss: float = Field(0, ge=-1e100, le=1e100)
    merit: float = Field(0, ge=-1e100, le=1e100)
    advice: Advice | None = None


class Shifts(BaseModel):
    """What to add to each model's logits, so that it predicts each class as often as the first."""

    logits: list[
        Annotated[list[Annotated[float, Field(ge=-50, le=50)]], Field(max_length=MAX_CLASSES)]
    ] = Field(max_length=MAX_FOLD_MODELS + 1)


class ClientReport(BaseModel):
    """What a client finds of a model, on samples that the model did not see."""

    counts: RankCounts | None = None
    quality: Quality | None = None
    gradient_norm: _Norm | None = None
    """The usual length of one sample's gradient in a new model, if gradients can be clipped."""
    linear_norm: _Norm | None = None
    """Likewise for `linear`."""


class Checkpoint(BaseModel):
    """Asks a client to store its momentum, because the server is about to store its state."""

    run: RunId


class ClientCounts(BaseModel):
    """What a client tells as it joins or revises: counts, and the planted samples it withdrew."""

    samples: Count
    withdrawn: list[Count] = Field(max_length=1000)
    """How many of its own samples each revision so far has withdrawn."""
    unknown: Count = 0
    """How many of its samples it does not train on, since they are new to its ledger."""
    units: Count = 0
    """Its users, or its samples with their copies."""
    spared: Count = 0
    """Its holdout, and the further copies of repeated samples."""
    room: Count = 0
    """How many more its budget lets it withdraw."""
    joins_folds: bool = True
    withdrawn_shadow: list[Annotated[int, Field(ge=-(2**63), lt=2**63)]] = []


class Release(BaseModel):
    """How the run ended. Only if the model is released do the arrays hold its changing weights."""

    run: RunId
    cycle: NonNegativeInt
    model: ModelNote
    sha256: str | None = None
    headline: str
    facts: list[tuple[str, str]]
    """For the client's report: the verdict, the evidence and the limits, in words."""
    own: list[tuple[str, str]]
    """Likewise, what the audit found of this client's data."""
    method: Method | None = None
    """With which to train a model alone, for comparison."""

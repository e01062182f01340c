"""The tables of a settings file, with every default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MAX_CLIENTS = 1000
DEVICES = r"^(auto|cpu|cuda(:\d+)?)$"


def _existing(path: Path) -> Path:
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    return path


def _partition(name: str) -> str:
    if not re.fullmatch(r"iid|label|(column|sole):.+|dirichlet:(?=.*[1-9])\d*\.?\d+", name):
        raise ValueError("expected iid, dirichlet:CONCENTRATION, label, sole:CLASS or column:NAME")
    return name


Partition = Annotated[str, AfterValidator(_partition)]
Input = Annotated[Path, AfterValidator(_existing)]
Share = Annotated[float, Field(gt=0, lt=1)]
ColumnKind = Literal["number", "category", "date", "text", "id"]
Statistic = Literal["mean", "median", "max", "min"]


def default_max_faulty(clients: int) -> int:
    return max(1, clients // 5) if clients >= 3 else 0


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Recipe(Section):
    """How a client turns its samples into one gradient."""

    batch_size: int = Field(32, ge=1, le=65_536)
    local_steps: int = Field(1, ge=1, le=100_000)
    momentum: float = Field(0.9, ge=0, lt=1)
    bits: Literal[16, 32] = 32
    """Of the weights and the gradient as they travel."""
    shrinkage: NonNegativeFloat = 0
    """A weight decay that each party adds to its gradient. In settings, it is for 1,000 samples."""

    def for_samples(self, count: int) -> Self:
        return self.model_copy(update={"shrinkage": self.shrinkage * (1000 / count) ** 1.5})


class PrivateRecipe(Recipe):
    """With a noise multiplier, it is DP-SGD."""

    noise_multiplier: NonNegativeFloat = 0
    max_grad_norm: PositiveFloat = 1


class Treatment(Section):
    """How a party limits what any one of its samples can do to the model."""

    bound: NonNegativeFloat = 0
    """Each sample's gradient is scaled by its label's probability, to this power."""
    warm_up: NonNegativeInt = 0
    """The rounds over which `bound` grows to its value. At first, every label is improbable."""
    clip: NonNegativeFloat = 0
    """Each sample's gradient is shortened to this length, and each user counts once."""
    class_weights: list[PositiveFloat] = []
    usual_size: NonNegativeInt = 0
    """A party with some times as many samples takes batches as many times larger."""


class OptimizerSettings(Section):
    name: str = "SGD"
    learning_rate: PositiveFloat = 0.3
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    options: dict[str, Any] = {}


class RuleSettings(Section):
    name: str = "sieve"
    distance: str = "euclidean"
    keep: PositiveInt | None = None
    max_deviation: PositiveFloat | None = None
    anchor_size: NonNegativeInt = 200

    @model_validator(mode="after")
    def _fits_the_rule(self) -> Self:
        if (self.name == "threshold") != (self.max_deviation is not None):
            raise ValueError("max_deviation and name = 'threshold' go together")
        if self.distance != "euclidean" and self.name not in ("rank", "threshold"):
            raise ValueError("distance needs name = 'rank' or 'threshold'")
        if self.keep and self.name != "rank":
            raise ValueError("keep needs name = 'rank'")
        return self


class AuditSettings(Section):
    enabled: bool = True
    threshold: Share = 0.06
    tail: float = Field(0.04, gt=0.01, le=1)
    statistic: Statistic = "mean"
    confidence: float = Field(0.95, ge=0.5, le=0.999)
    cycles: int = Field(8, ge=1, le=20)
    holdout: float = Field(0.2, ge=0, le=0.5)
    folds: bool = True
    membership: Literal["planted", "given", "unknown"] = "planted"
    plant: Share = 0.5
    sealed: float = Field(0.9, gt=0, le=1)
    references: int = Field(4, ge=1, le=256)
    sampling: Literal["halves", "stratified", "random", "list"] = "halves"
    reference_rows: list[list[NonNegativeInt]] = []
    draws: int = Field(1, ge=1, le=64)
    score: str = "trace"
    error: str = "loss"
    targets: Input | None = None
    withdraw: Annotated[float, Field(ge=0, lt=1)] | Literal["exposed"] = "exposed"
    admit: bool = False

    @model_validator(mode="after")
    def _fits_the_sampling(self) -> Self:
        if (self.sampling == "list") != bool(self.reference_rows):
            raise ValueError("reference_rows and sampling = 'list' go together")
        if self.sampling == "halves" and self.references % 2:
            raise ValueError("sampling = 'halves' needs an even number of references")
        if self.membership == "unknown" and self.statistic != "mean":
            raise ValueError("with membership = 'unknown', only the mean can be bounded")
        return self


class RemedySettings(Section):
    """A change to training. One that is named starts once `after` audits have failed."""

    name: Literal["auto", "none", "sgld", "dp-sgd"] = "auto"
    after: NonNegativeInt = 0
    temperature: PositiveFloat = 1e-5
    noise_multiplier: PositiveFloat = 1
    max_grad_norm: PositiveFloat = 1
    delta: Share = 1e-5
    allow_linear: bool = False
    """Whether the ladder may train `linear` in place of the model."""

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        given = self.model_dump(exclude={"name", "allow_linear"}, exclude_defaults=True)
        if self.name in ("auto", "none") and given:
            raise ValueError("give its name too: sgld or dp-sgd")
        return self


class Method(Section):
    """How one model is trained."""

    model: str
    loss: str
    device: str
    rounds: int
    seed: int
    recipe: PrivateRecipe
    optimizer: OptimizerSettings
    temperature: float
    treatment: Treatment = Treatment()
    noise: float = 0
    """The standard deviation of what the server adds to each round's gradient."""
    stop_at: int | None = None
    """The round at which training ends, if that is before the learning rate's schedule does."""

    @property
    def last_round(self) -> int:
        return self.stop_at or self.rounds


class NetworkSettings(Section):
    """What may change when a run is resumed."""

    listen: str = "127.0.0.1:9440"
    deadline: PositiveFloat = 60
    join_wait: NonNegativeFloat = 120
    checkpoint_every: NonNegativeFloat = 10

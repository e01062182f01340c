"""Every setting, with its default. Nothing here imports torch, so a mistake is reported at once."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from fedsieve.common.errors import InputError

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


class PrivateRecipe(Recipe):
    """With a noise multiplier, it is DP-SGD."""

    noise_multiplier: NonNegativeFloat = 0
    max_grad_norm: PositiveFloat = 1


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
    cycles: int = Field(4, ge=1, le=20)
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
    """A change to training, from the start or once `after` audits have failed."""

    name: Literal["none", "sgld", "dp-sgd"] = "none"
    after: NonNegativeInt = 0
    temperature: PositiveFloat = 1e-5
    noise_multiplier: PositiveFloat = 1
    max_grad_norm: PositiveFloat = 1
    delta: Share = 1e-5

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.name == "none" and self.model_dump(exclude_defaults=True):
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


class NetworkSettings(Section):
    """What may change when a run is resumed."""

    listen: str = "127.0.0.1:9440"
    deadline: PositiveFloat = 60
    join_wait: NonNegativeFloat = 120
    checkpoint_every: NonNegativeFloat = 10


class PartySettings(Section):
    """What each party chooses for itself."""

    model: str = "auto"
    loss: str = "auto"
    reader: str | None = None
    label: str | None = None
    ignore: list[str] = []
    day_first: bool | None = None


class DeviceSettings(Section):
    device: str = Field("cpu", pattern=DEVICES)


class SchemaSettings(PartySettings):
    """What the server says of the data, beyond what its own shows."""

    task: Literal["auto", "classification", "regression"] = "auto"
    classes: list[str | int] = []
    columns: dict[str, ColumnKind] = {}
    user: str | None = None
    image_size: int | None = Field(None, ge=5, le=1024)
    standardise: bool = True


class BudgetSettings(Section):
    budget: float = Field(0.2, ge=0, le=0.5)


class ClientSettings(PartySettings, DeviceSettings, BudgetSettings):
    data: Input
    state: Path


class ClientProcessSettings(ClientSettings):
    attack: str | None = None


class AuditedSettings(SchemaSettings, DeviceSettings):
    """What an audit needs: the server's data, and how the model is trained."""

    shadow: Input | None = None
    test: Input | None = None
    rounds: PositiveInt = 1000
    seed: NonNegativeInt = 0
    training: Recipe = Recipe()
    optimizer: OptimizerSettings = OptimizerSettings()
    remedy: RemedySettings = RemedySettings()
    audit: AuditSettings = AuditSettings()

    def method(self, cycle: int) -> Method:
        remedy = self.remedy.name if cycle >= self.remedy.after else "none"
        private = {"noise_multiplier", "max_grad_norm"} if remedy == "dp-sgd" else set()
        return Method(
            model=self.model,
            loss=self.loss,
            device=self.device,
            rounds=self.rounds,
            seed=self.seed,
            recipe=PrivateRecipe(**dict(self.training), **self.remedy.model_dump(include=private)),
            optimizer=self.optimizer,
            temperature=self.remedy.temperature if remedy == "sgld" else 0,
        )


class ModelAuditSettings(AuditedSettings):
    """For `fedsieve audit`."""

    shadow: Input
    members: Input | None = None


class ServerSettings(AuditedSettings):
    clients: int = Field(5, ge=1, le=MAX_CLIENTS)
    clients_per_round: PositiveInt | None = None
    max_faulty: NonNegativeInt | None = None
    strategy: str = "trusted-gradient"
    rule: RuleSettings = RuleSettings()
    network: NetworkSettings = NetworkSettings()

    @property
    def faulty(self) -> int:
        """f: how many clients may be hostile."""
        return default_max_faulty(self.clients) if self.max_faulty is None else self.max_faulty

    @property
    def quorum(self) -> int:
        return 2 * self.faulty + 1

    @model_validator(mode="after")
    def _can_reach_the_quorum(self) -> Self:
        asked = min(self.clients, self.clients_per_round or self.clients)
        if asked < self.quorum:
            raise ValueError(
                f"max_faulty = {self.faulty} needs {self.quorum} clients in each round, "
                f"but there are {asked}"
            )
        if self.rule.keep and self.rule.keep > asked:
            raise ValueError(f"rule.keep = {self.rule.keep}, but a round has {asked} clients")
        return self


class RunSettings(ServerSettings, BudgetSettings):
    """A whole federation on one machine."""

    data: Annotated[list[Input], Field(min_length=2)] | Input
    """One path to share out, or one for each client."""
    partition: Partition = "iid"
    attack: str | None = None
    attackers: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _counts_the_paths(cls, values: Any) -> Any:
        paths = values.get("data")
        if not isinstance(paths, list | tuple) or not paths:
            return values
        if len(paths) == 1:
            return values | {"data": paths[0]}
        if values.get("clients", len(paths)) != len(paths) or "partition" in values:
            raise ValueError("with a data path for each client, omit clients and partition")
        return values | {"clients": len(paths)}

    @model_validator(mode="after")
    def _has_room_for_attackers(self) -> Self:
        if self.attackers and not self.attack:
            raise ValueError("attackers needs an attack")
        if self.attack and (self.attackers or 1) >= self.clients:
            raise ValueError("at least one client must be honest")
        return self


class LabSettings(SchemaSettings):
    """A sweep: every rule meets every attack, on every partition, with every seed."""

    data: Input
    test: Input
    rules: list[RuleSettings] = Field([RuleSettings()], min_length=1)
    attacks: list[str] = Field(["none"], min_length=1)
    partitions: list[Partition] = Field(["iid"], min_length=1)
    seeds: list[NonNegativeInt] = Field([0], min_length=1)
    clients: int = Field(20, ge=3, le=MAX_CLIENTS)
    attackers: PositiveInt = 4
    rounds: PositiveInt = 300
    anchor_classes: list[str | int] = []
    training: Recipe = Recipe()
    optimizer: OptimizerSettings = OptimizerSettings()

    @field_validator("rules", mode="before")
    @classmethod
    def _names_are_rules(cls, rules: Any) -> Any:
        if not isinstance(rules, list):
            return rules
        return [{"name": rule} if isinstance(rule, str) else rule for rule in rules]

    @model_validator(mode="after")
    def _honest_majority(self) -> Self:
        if 2 * self.attackers >= self.clients:
            raise ValueError("attackers must be under half of the clients")
        return self


S = TypeVar("S", bound=Section)
_PATHS = {"data", "shadow", "test", "state", "targets", "members"}


def load_settings(
    kind: type[S],
    config: Path | None,
    flags: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> S:
    """Read a TOML file, then apply the flags given. A nested one is named as `audit.enabled`."""
    values: dict[str, Any] = {}
    if config:
        try:
            values = _normalised(tomllib.loads(config.read_text("utf-8-sig")), config.parent)
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"cannot read {config}: {error}") from error
    for name, value in flags.items():
        section, _, key = name.replace("-", "_").rpartition(".")
        table = values.setdefault(section, {}) if section else values
        if value not in (None, [], ()) and isinstance(table, dict):
            table.update(merged(table, {key: value}))
    try:
        return kind.model_validate(merged(defaults or {}, values))
    except ValidationError as error:
        raise InputError(f"invalid settings:\n{_list_problems(error)}") from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {**base} | {
        key: merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def _normalised(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Accept keys spelled as flags are, and take paths as relative to the file."""
    result = {}
    for key, value in table.items():
        if isinstance(value, dict):
            value = value if key == "columns" else _normalised(value, folder)
        elif key == "data" and isinstance(value, list):
            value = [folder / Path(str(path)).expanduser() for path in value]
        elif isinstance(value, list):
            value = [_normalised(v, folder) if isinstance(v, dict) else v for v in value]
        elif key in _PATHS and isinstance(value, str):
            value = folder / Path(value).expanduser()
        result[key.replace("-", "_")] = value
    return result


def _list_problems(error: ValidationError) -> str:
    lines, problems = [], error.errors()
    for problem in problems:
        # A union's branches are named with brackets, and each reports the problem its own way.
        place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        if place == "data" and problem["type"] in ("list_type", "path_type") and len(problems) > 1:
            continue
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            cause = "no such setting"
        lines.append(f"  {place}: {cause}" if place else f"  {cause}")
    return "\n".join(lines)

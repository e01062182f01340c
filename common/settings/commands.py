"""The settings that each command takes."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedsieve.common.settings.sections import (
    DEVICES,
    MAX_CLIENTS,
    AuditSettings,
    ColumnKind,
    Input,
    Method,
    NetworkSettings,
    OptimizerSettings,
    Partition,
    PrivateRecipe,
    Recipe,
    RemedySettings,
    RuleSettings,
    Section,
    Share,
    default_max_faulty,
)

_FEWEST_ROUNDS, _ROUNDS_PER_ROOT = 300, 15


class PartySettings(Section):
    """What each party chooses for itself."""

    task: str = Field("auto", pattern=r"^(auto|classification|regression|.+:.+)$")
    model: str = "auto"
    loss: str = "auto"
    reader: str | None = None
    label: str | None = None
    ignore: list[str] = []
    unlabelled: Literal["refuse", "skip", "class"] = "refuse"
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None

    @property
    def own_task(self) -> str | None:
        return self.task if ":" in self.task else None

    @model_validator(mode="before")
    @classmethod
    def _a_task_brings_its_model(cls, values: Any) -> Any:
        if ":" not in (task := str(values.get("task", ""))):
            return values
        if {values.get(key) for key in ("model", "loss", "reader")} - {None, "auto", task}:
            raise ValueError("a Task has its own model, loss and data: omit model, loss and reader")
        return values | {"model": task}


class DeviceSettings(Section):
    device: str = Field("cpu", pattern=DEVICES)


class SchemaSettings(PartySettings):
    """What the server says of the data, beyond what its own shows."""

    classes: list[str | int] = []
    columns: dict[str, ColumnKind] = {}
    user: str | None = None
    image_size: int | None = Field(None, ge=5, le=1024)
    standardise: bool = True


class CheckSettings(SchemaSettings):
    """For `fedsieve check`. It takes any command's file, and skips what it does not need."""

    model_config = ConfigDict(extra="ignore")

    data: Input


class BudgetSettings(Section):
    budget: float = Field(0.2, ge=0, le=0.5)


class ClientSettings(PartySettings, DeviceSettings, BudgetSettings):
    data: Input
    state: Path
    only_samples: list[NonNegativeInt] | None = None
    join_folds: bool = True
    train_alone: bool = True
    holdout_key: str | None = None
    earlier_states: list[Path] = []


class ClientProcessSettings(ClientSettings):
    attack: str | None = None


class AuditedSettings(SchemaSettings, DeviceSettings):
    """What an audit needs: the server's data, and how the model is trained."""

    shadow: Input | None = None
    test: Input | None = None
    rounds: PositiveInt = 1000
    adapt_rounds: bool = False
    """Whether fewer samples get fewer rounds, and training stops once the holdouts fare worse."""
    seed: NonNegativeInt = 0
    training: Recipe = Recipe()
    optimizer: OptimizerSettings = OptimizerSettings()
    remedy: RemedySettings = RemedySettings()
    audit: AuditSettings = AuditSettings()

    def method(self, cycle: int, secret: int | None = None, samples: int = 0) -> Method:
        """Within a run, its `secret` takes the place of the seed. `samples` are 0 if unknown."""
        rounds = self.rounds
        if self.adapt_rounds and samples:
            rounds = min(
                rounds, max(_FEWEST_ROUNDS, 50 * round(_ROUNDS_PER_ROOT * math.sqrt(samples) / 50))
            )
        remedy = self.remedy.name if cycle >= self.remedy.after else "none"
        private = {"noise_multiplier", "max_grad_norm"} if remedy == "dp-sgd" else set()
        return Method(
            model=self.model,
            loss=self.loss,
            device=self.device,
            rounds=rounds,
            seed=self.seed if secret is None else secret,
            recipe=PrivateRecipe(
                **dict(self.training.for_samples(samples or 1000)),
                **self.remedy.model_dump(include=private),
            ),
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
    init: Input | None = None
    public_weights: bool = False
    class_weights: dict[str, PositiveFloat] = {}
    decision_threshold: Share | None = None
    """For two classes: the second is predicted above this probability. By default, it is chosen."""
    tensorboard: bool = False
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

    def without(self, absent: int) -> Self:
        """For a training that so many clients take no part in. f falls if the quorum must."""
        clients = max(1, self.clients - absent)
        faulty = min(self.faulty, (clients - 1) // 2)
        return self.model_copy(update={"clients": clients, "max_faulty": faulty})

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
    time: str | None = None
    """A column of dates or numbers. The test data is then the latest, and not a random part."""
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

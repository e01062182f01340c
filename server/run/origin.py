"""The weights that a run starts from, and whether an audit can believe them to be clean."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import nn

from fedsieve.common.models import MODELS
from fedsieve.common.protocol.notes import Origin
from fedsieve.common.protocol.weights import CHANGING, FlatModel
from fedsieve.common.settings import ServerSettings
from fedsieve.common.storage.files import Arrays
from fedsieve.common.storage.model_file import RELEASED, load_weights
from fedsieve.common.task import Task
from fedsieve.common.task.building import build_model
from fedsieve.common.task.devices import seeded
from fedsieve.common.task.presets import with_presets
from fedsieve.server.run.saved import SavedModel
from fedsieve.server.run.setup import Setup

T = TypeVar("T", bound=ServerSettings)

_DECLARE = "If they never saw any client's data, set public_weights = true"
_FEWEST_COMPARED, _MOST_COMPARED = 16, 10_000
_WIDER, _UNLIKE = 1.5, 1e-6


@dataclass(frozen=True)
class Start:
    """Weights that have seen the clients' data may have seen their holdouts. No comparison of
    members with holdouts would then show what they give away.
    """

    saved: SavedModel | None = None
    origin: Origin | None = None
    doubt: str | None = None
    """Why the run cannot pass."""
    is_public: bool = False

    @classmethod
    def of(cls, settings: ServerSettings, task: Task) -> Self:
        saved = SavedModel.read(settings.init) if settings.init else None
        if settings.public_weights:
            return cls(saved, is_public=True)
        if not saved:
            name = None if settings.model in MODELS else _loaded_weight(task)
            doubt = f"the model is built with trained weights of unknown history, such as {name}"
            return cls(doubt=name and f"{doubt}. {_DECLARE}")
        if not saved.note:
            return cls(saved, doubt=f"the first weights are of unknown history. {_DECLARE}")
        if saved.note.verdict not in RELEASED:
            return cls(saved, doubt="the first weights are those of a model that was not released")
        if not saved.note.spared_holdouts:
            doubt = "the first weights may have been trained on all of the clients' samples"
            return cls(saved, doubt=f"{doubt}, so none is left to compare with. {_DECLARE}")
        origin = Origin(
            sha256=saved.sha256(),
            passed=saved.note.verdict == "passed",
            clients=list(saved.summary.clients) if saved.summary else None,
        )
        return cls(saved, origin)

    def applied_to(self, model: nn.Module) -> nn.Module:
        return load_weights(model, self.saved.arrays, self.saved.path) if self.saved else model

    def for_references(self, first: Callable[[], nn.Module]) -> Arrays:
        """They start where the model did only if that holds nothing of the clients' data."""
        return FlatModel(first()).export(CHANGING) if self.saved and self.is_public else {}


def going_on_from(settings: T, setup: Setup) -> T:
    """A run that starts from a model of fedsieve's takes its schema, and any built-in model."""
    if not settings.init or not (note := SavedModel.read(settings.init).note):
        return settings
    schema = setup.schemas.setdefault("training", note.data_schema)
    is_other = note.model in MODELS and note.model != with_presets(settings, schema).model
    if settings.model == "auto" and is_other:
        return settings.model_copy(update={"model": note.model})
    return settings


def _loaded_weight(task: Task) -> str | None:
    """One that does not follow the seed, and is not what its layer would draw for itself."""
    first, second = (build_model(task, "history", seed) for seed in range(2))
    for (prefix, layer), twin in zip(first.named_modules(), second.modules(), strict=True):
        for name, weights in layer.named_parameters(recurse=False):
            is_fixed = torch.equal(weights, twin.get_parameter(name))
            is_varied = weights.numel() >= _FEWEST_COMPARED and weights.min() < weights.max()
            if is_fixed and is_varied and not _looks_drawn(layer, name):
                return f"{prefix}.{name}".lstrip(".")
    return None


@torch.no_grad()
def _looks_drawn(layer: nn.Module, name: str) -> bool:
    from scipy.stats import ks_2samp

    fresh = copy.deepcopy(layer)
    reset = getattr(fresh, "reset_parameters", None) or getattr(fresh, "_reset_parameters", None)
    if not reset:
        return False
    given, draws = layer.get_parameter(name).flatten().float(), []
    with seeded("history"):
        for _ in range(1 + _MOST_COMPARED // len(given)):
            reset()
            draws.append(fresh.get_parameter(name).flatten().float().clone())
    drawn = torch.cat(draws)
    if given.abs().max() > _WIDER * drawn.abs().max():
        return False
    step = 1 + len(given) // (100 * _MOST_COMPARED)
    return bool(
        ks_2samp(given[::step].numpy(), drawn[::step].numpy(), method="asymp").pvalue > _UNLIKE
    )

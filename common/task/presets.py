"""The model and recipe that suit each kind of data, for settings that leave them open."""

import math
from typing import Any, TypeVar

from fedsieve.common.data.schema import Kind, Schema
from fedsieve.common.settings import AuditedSettings, OptimizerSettings, SchemaSettings, merged

T = TypeVar("T", bound=SchemaSettings)


def _adam(learning_rate: float, **options: float) -> dict[str, Any]:
    """With no momentum of its own, since the clients' gradients come with theirs."""
    return {
        "name": "Adam",
        "learning_rate": learning_rate,
        "options": {"betas": [0.0, 0.99]} | options,
    }


_PRESETS: dict[Kind, dict[str, Any]] = {
    "table": {
        "model": "tabular",
        "training": {"batch_size": 64},
        "optimizer": _adam(0.003),
    },
    "text": {"model": "linear", "optimizer": {"learning_rate": 1}},
    "image": {"model": "convnet", "optimizer": _adam(0.004)},
    "audio": {"model": "convnet", "optimizer": _adam(0.004)},
    "ids": {
        "model": "factors",
        "rounds": 300,
        "training": {"batch_size": 256},
        "optimizer": _adam(0.02, weight_decay=4e-5),
    },
}
# Those models' inputs differ too much in scale for one step size.
_FOR_SGD = {"table": {"model": "mlp"}, "image": {"model": "cnn"}, "audio": {"model": "cnn"}}
_MOST_ROUNDS = {"tabular": 2000, "convnet": 3000}
# For a table of so many features. More features can overfit in more ways.
_SHRINKAGE, _USUAL_FEATURES = 0.014, 12
# A squared error has no bound on its slope, so plain SGD at the usual rate would diverge.
_FOR_NUMBERS = {"optimizer": _adam(0.004)}


def with_presets(settings: T, schema: Schema) -> T:
    """With `model = "auto"` replaced. A model or optimizer that is given gets no preset."""
    if schema.is_opaque:
        return settings
    given = settings.model_dump(exclude_unset=True)
    preset = {} if schema.classes else dict(_FOR_NUMBERS)
    if settings.model == "auto":
        preset |= _for_auto(settings, schema)
        given.pop("model", None)
    if given.get("optimizer", {}).keys() - {"schedule"}:
        preset.pop("optimizer", None)
    return settings.model_validate(merged(preset, given))


def _for_auto(settings: SchemaSettings, schema: Schema) -> dict[str, Any]:
    preset, optimizer = _PRESETS[schema.kind], getattr(settings, "optimizer", OptimizerSettings())
    if optimizer.model_fields_set - {"schedule"} and optimizer.name.lower() == "sgd":
        preset = _FOR_SGD.get(schema.kind, preset)
    if preset["model"] == "tabular":
        shrinkage = _SHRINKAGE * (math.prod(schema.shape) / _USUAL_FEATURES) ** 0.25
        preset = merged(preset, {"training": {"shrinkage": round(shrinkage, 4)}})
    if not isinstance(settings, AuditedSettings):
        return preset
    if preset["model"] in _MOST_ROUNDS and "rounds" not in settings.model_fields_set:
        preset = preset | {"rounds": _MOST_ROUNDS[preset["model"]], "adapt_rounds": True}
    if schema.kind == "table" and settings.remedy.name == "auto":
        preset = preset | {"remedy": {"allow_linear": True}}
    return preset

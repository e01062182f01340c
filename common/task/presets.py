"""The model and recipe that suit each kind of data, for settings that leave them open."""

from typing import Any, TypeVar

from fedsieve.common.data.schema import Kind, Schema
from fedsieve.common.settings import AuditedSettings, SchemaSettings, merged

T = TypeVar("T", bound=SchemaSettings)


def _adam(learning_rate: float, **options: float) -> dict[str, Any]:
    """With no momentum of its own, since the clients' gradients come with theirs."""
    return {
        "name": "Adam",
        "learning_rate": learning_rate,
        "options": {"betas": [0.0, 0.99]} | options,
    }


_PRESETS: dict[Kind, dict[str, Any]] = {
    "table": {"model": "mlp"},
    "text": {"model": "linear", "optimizer": {"learning_rate": 1}},
    "image": {"model": "cnn", "optimizer": _adam(0.004)},
    "audio": {"model": "cnn", "optimizer": _adam(0.004)},
    "ids": {
        "model": "factors",
        "rounds": 300,
        "training": {"batch_size": 256},
        "optimizer": _adam(0.02, weight_decay=4e-5),
    },
}
# A squared error has no bound on its slope, so plain SGD at the usual rate would diverge.
_FOR_NUMBERS = {"optimizer": _adam(0.004)}


def with_presets(settings: T, schema: Schema) -> T:
    """With `model = "auto"` replaced. A model or optimizer that is given gets no preset."""
    if schema.is_opaque:
        return settings
    given = settings.model_dump(exclude_unset=True)
    preset = {} if schema.classes else dict(_FOR_NUMBERS)
    if settings.model == "auto":
        preset |= _PRESETS[schema.kind]
        given.pop("model", None)
        is_remedied = isinstance(settings, AuditedSettings) and settings.remedy.name == "auto"
        if is_remedied and schema.kind == "table":
            preset["remedy"] = {"allow_linear": True}
    if given.get("optimizer", {}).keys() - {"schedule"}:
        preset.pop("optimizer", None)
    return settings.model_validate(merged(preset, given))

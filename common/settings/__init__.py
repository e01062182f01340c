"""Every setting. Nothing here imports torch, so a mistake is reported at once."""

from fedsieve.common.settings.commands import (
    AuditedSettings,
    ClientProcessSettings,
    ClientSettings,
    LabSettings,
    ModelAuditSettings,
    PartySettings,
    RunSettings,
    SchemaSettings,
    ServerSettings,
)
from fedsieve.common.settings.loading import S, load_settings, merged
from fedsieve.common.settings.sections import (
    DEVICES,
    MAX_CLIENTS,
    AuditSettings,
    ColumnKind,
    Method,
    OptimizerSettings,
    PrivateRecipe,
    Recipe,
    RuleSettings,
    Statistic,
    default_max_faulty,
)

__all__ = [
    "DEVICES",
    "MAX_CLIENTS",
    "AuditSettings",
    "AuditedSettings",
    "ClientProcessSettings",
    "ClientSettings",
    "ColumnKind",
    "LabSettings",
    "Method",
    "ModelAuditSettings",
    "OptimizerSettings",
    "PartySettings",
    "PrivateRecipe",
    "Recipe",
    "RuleSettings",
    "RunSettings",
    "S",
    "SchemaSettings",
    "ServerSettings",
    "Statistic",
    "default_max_faulty",
    "load_settings",
    "merged",
]

"""From a TOML file and flags to checked settings."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    ValidationError,
)

from fedsieve.common.errors import InputError
from fedsieve.common.settings.sections import Section

S = TypeVar("S", bound=Section)
_PATHS = {"data", "shadow", "test", "state", "targets", "members", "init"}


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
        elif key in ("data", "earlier_states") and isinstance(value, list):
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

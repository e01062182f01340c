"""Lets settings hold a user's own Python objects: models, tasks, rules and data."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from fedsieve.common.plugins import LENT, lending, name_of
from fedsieve.common.task import Task

_DATA = ("data", "shadow", "test", "members", "targets")


@contextmanager
def named(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings with a name or path for each object. Those hold until the block ends."""
    objects: dict[str, Any] = {}

    def name(key: str, value: Any) -> Any:
        if key in _DATA and not isinstance(value, str | Path | list | None):
            (path := Path(folder, f"{key}-{len(objects) + 1}")).touch()
            objects[str(path)] = value
            return path
        if isinstance(value, dict):
            return {inner: name(inner, item) for inner, item in value.items()}
        if isinstance(value, list):
            return [name("name" if key == "rules" else key, item) for item in value]
        if not callable(value) and not isinstance(value, Task):
            return value
        if not (found := name_of(value)):
            found = f"{LENT}{key if key != 'name' else len(objects) + 1}"
            is_built = key == "model" and isinstance(value, nn.Module)
            objects[found] = (lambda schema: copy.deepcopy(value)) if is_built else value
        return {"name": found} if key in ("rule", "optimizer") else found

    with TemporaryDirectory(prefix="fedsieve-") as folder:
        values = {key: name(key, value) for key, value in settings.items()}
        with lending(objects):
            yield values

"""A small project that works as it is, and is meant to be edited."""

import logging
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fedsieve.common.storage.files import write_atomically
from fedsieve.server.run.store import check_unused

log = logging.getLogger(__name__)

_CLIENTS = 3


def new_project(folder: str | Path) -> None:
    """Write a small working project into `folder`, which must be new or empty.

    >>> new_project("my-task")
    >>> Path("my-task/task.py").exists()
    True
    """
    folder = Path(folder)
    check_unused(folder, resume=False)
    # The name goes into TOML and YAML, and Flower and compose both restrict it.
    name = "-".join(re.findall(r"[a-z0-9]+", folder.resolve().name.lower()))
    values = {"name": name if name[:1].isalpha() else f"my-{name or 'project'}"}
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9-]{0,31}", folder.resolve().name):
        log.warning("For `flwr run`, rename the folder with up to 32 letters, digits and hyphens.")
    clients = [f"client-{number + 1}" for number in range(_CLIENTS)]
    for template in files(__package__).joinpath("template").iterdir():
        text = jinja2.Template(template.read_text("utf-8"), keep_trailing_newline=True)
        content = text.render(values, clients=clients).encode()
        write_atomically(folder / template.name.removesuffix(".jinja"), content)
    np.savez(folder / "data.npz", **_spirals())


def _spirals() -> dict[str, Any]:
    """Made-up data, and enough of it for the audit's default limits."""
    rng = np.random.default_rng(0)
    arm, radius = rng.integers(3, size=12_000), rng.uniform(0.2, 2, size=12_000)
    angle = 2 * np.pi * arm / 3 + 2 * radius + rng.normal(scale=0.3, size=12_000)
    points = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return {"points": points.astype(np.float32), "arms": arm}

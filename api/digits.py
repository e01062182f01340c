"""The demo's data and settings. The demo itself is `run`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fedsieve.common.seeds import generator
from fedsieve.common.settings import RunSettings, load_settings

log = logging.getLogger(__name__)

_MISLABELLED = 0.1
_TEST = 250
_SETTINGS = {"model": "linear", "clients": 7, "attack": "sign-flip", "rounds": 150}


@contextmanager
def demo_settings(flags: dict[str, Any]) -> Iterator[RunSettings]:
    """The settings that train on the digits, whose files last until the block ends."""
    with TemporaryDirectory(prefix="fedsieve-") as folder:
        yield _write_digits(Path(folder), flags)


def _write_digits(folder: Path, flags: dict[str, Any]) -> RunSettings:
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), generator(flags.get("seed") or 0, "demo")
    order = rng.permutation(len(digits.target))
    x, y = digits.images[order], digits.target[order]
    parts = {"test": slice(_TEST), "data": slice(_TEST, None)}
    wrong = _TEST + rng.permutation(len(y) - _TEST)[: round(_MISLABELLED * (len(y) - _TEST))]
    y[wrong] = (y[wrong] + rng.integers(1, 10, len(wrong))) % 10
    for name, rows in parts.items():
        np.savez(folder / f"{name}.npz", x=x[rows], y=y[rows])
    given = {name: value for name, value in flags.items() if value is not None}
    paths = {name: folder / f"{name}.npz" for name in parts}
    settings = load_settings(RunSettings, None, _SETTINGS | paths | given)
    log.info(
        "%s",
        f"Demo: scikit-learn's handwritten digits. client-{settings.clients} attacks, by flipping "
        f"and scaling its gradient. Clean digits barely leak, so {_MISLABELLED:.0%} of the "
        "training samples are mislabelled on purpose: models memorise odd records.\n",
    )
    return settings

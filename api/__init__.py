"""Each command as a function. Keywords are settings, as in a TOML file: see docs/python.md.

The docstrings' examples take `data.npz`, `shadow.npz` and `test.npz` to be labelled data,
`runs/first` a finished run on it, and `certs` a CA with the client `north`.

Nothing here prints. A name is imported when it is first used, since most need torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsieve.api.jobs import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    return getattr(import_module("fedsieve.api.jobs"), name)

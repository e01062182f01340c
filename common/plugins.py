"""Users' own objects, named in the settings as `module:object`."""

import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar, cast

from fedsieve.common.errors import InputError

T = TypeVar("T")


def resolve(name: str, built_in: Mapping[str, T], kind: str) -> T:
    """Look up a name from this machine's own settings. Never call it on a name from a peer."""
    if name in built_in:
        return built_in[name]
    if ":" not in name:
        raise InputError(f"unknown {kind} {name!r}: use {', '.join(built_in)} or module:object")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that a user's file shadows no library
    try:
        return cast(T, pkgutil.resolve_name(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the {kind} {name!r}: {error}") from error

"""Users' own objects, named in the settings as `module:object`."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, TypeVar, cast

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
    _prefer_current_folder(name.partition(":")[0].split("."))
    try:
        return cast(T, pkgutil.resolve_name(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the {kind} {name!r}: {error}") from error


def name_of(thing: Callable[..., Any]) -> str:
    """The name by which `resolve` finds it."""
    if "<" in (name := getattr(thing, "__qualname__", "<")):
        raise InputError(f"{thing} has no name to be found by: define it at a module's top level")
    return f"{thing.__module__}:{name}"


def _prefer_current_folder(module: list[str]) -> None:
    """Some libraries, Opacus among them, install packages with names such as `examples`."""
    here, top = Path.cwd(), module[0]
    if top not in sys.modules and Path(f"{here.joinpath(*module)}.py").is_file():
        spec = PathFinder.find_spec(top, [str(here)])
        if spec and spec.submodule_search_locations:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
            sys.modules[top] = package = module_from_spec(spec)
            if spec.loader:
                spec.loader.exec_module(package)

"""Users' own objects, named in the settings as `module:object`."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, TypeVar, cast

from fedsieve.common.errors import InputError

T = TypeVar("T")

LENT = "object:"
"""How the name of an object begins that exists only in this process."""

_lent: ContextVar[Mapping[str, Any]] = ContextVar("lent")


@contextmanager
def lending(objects: Mapping[str, Any]) -> Iterator[None]:
    """Within the block, settings may name these objects, or paths that stand for data."""
    token = _lent.set({**_lent.get({}), **objects})
    try:
        yield
    finally:
        _lent.reset(token)


def lent(name: str) -> Any:
    return _lent.get({}).get(name)


def instance_of(name: str, kind: str) -> Any:
    """The named object. A class is called, once in a process."""
    found: Any = resolve(name, {}, kind)
    return _made(found) if isinstance(found, type) else found


@cache
def _made(kind: Callable[[], T]) -> T:
    return kind()


def resolve(name: str, built_in: Mapping[str, T], kind: str) -> T:
    """Look up a name from this machine's own settings. Never call it on a name from a peer."""
    if name in built_in:
        return built_in[name]
    if (found := lent(name)) is not None:
        return cast(T, found)
    if name.startswith(LENT):
        raise InputError(f"the {kind} was a Python object: pass it again, through fedsieve.api")
    if ":" not in name:
        raise InputError(f"unknown {kind} {name!r}: use {', '.join(built_in)} or module:object")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that a user's file shadows no library
    _prefer_current_folder(name.partition(":")[0].split("."))
    try:
        return cast(T, pkgutil.resolve_name(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the {kind} {name!r}: {error}") from error


def name_of(thing: object) -> str | None:
    """The name by which `resolve` finds it in any process, if it has one."""
    module, name = getattr(thing, "__module__", "__main__"), getattr(thing, "__qualname__", "<")
    return None if "<" in name else f"{module}:{name}"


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


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """For a block that imports what only this extra installs."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{error}. In fedsieve's folder, run: pip install '.[{name}]'") from error

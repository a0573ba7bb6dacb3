"""Finding a policy by its name: among the modules of the configuration, then the entry points."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from symtable import symtable
from traceback import extract_tb
from types import ModuleType

_FUNCTIONS = {"uemfs.placement": "place", "uemfs.disciplines": "decide"}


@cache
def _installed(group: str) -> dict[str, str]:
    """The module behind each entry point of the group."""
    from importlib.metadata import entry_points

    return {point.name.lower(): point.module for point in entry_points(group=group)}


def names(group: str, modules: Mapping[str, Path]) -> list[str]:
    return sorted({*_installed(group), *modules})


def choices(group: str, modules: Mapping[str, Path]) -> list[str]:
    """The names to offer a user: all but the files that are clearly policies of the other kind."""
    others = {name for name, path in modules.items() if group not in _groups_of(path)}
    return [name for name in names(group, modules) if name not in others]


def _groups_of(path: Path) -> list[str]:
    """By the functions that the file names, since none of its code may run here. In doubt, all."""
    try:
        bound = symtable(path.read_text("utf-8-sig"), str(path), "exec").get_identifiers()
    except (OSError, SyntaxError, ValueError):
        return list(_FUNCTIONS)
    return [group for group, name in _FUNCTIONS.items() if name in bound] or list(_FUNCTIONS)


def is_built_in(group: str, name: str, modules: Mapping[str, Path]) -> bool:
    return name not in modules and _installed(group).get(name, "").startswith("uemfs.")


def check(group: str, name: str, modules: Mapping[str, Path]) -> None:
    """Raise ValueError unless there is such a policy. None of its code runs."""
    if name not in names(group, modules):
        raise ValueError(
            f"no policy is named {name!r}; choose {', '.join(choices(group, modules))},"
            " or give your own file a name in the configuration's [policy.modules]"
        )


def load(group: str, name: str, modules: Mapping[str, Path]) -> ModuleType:
    """Raises ValueError if there is no such policy, or if it cannot be imported."""
    check(group, name, modules)
    try:
        if name in modules:
            return _from_file(name, modules[name])
        return importlib.import_module(_installed(group)[name])
    except Exception as error:
        cause = fault(error, str(modules.get(name, "")))
        raise ValueError(f"the policy {name!r} cannot be loaded: {cause}") from error


def fault(error: Exception, file: str | None) -> str:
    """What a policy raised, and the last line of its own file that had a part in it."""
    lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({file}, line {lines[-1]})" if lines else "")


@cache
def _from_file(name: str, path: Path) -> ModuleType:
    if not path.is_file():
        raise ImportError(f"there is no file {path}")
    specification = importlib.util.spec_from_file_location(f"_uemfs_policy_{name}", path)
    if specification is None or specification.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module

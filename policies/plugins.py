"""Finding a policy by its name: among the modules of the configuration, then the entry points."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType


@cache
def _installed(group: str) -> dict[str, str]:
    """The module behind each entry point of the group."""
    from importlib.metadata import entry_points

    return {point.name.lower(): point.module for point in entry_points(group=group)}


def names(group: str, modules: Mapping[str, Path]) -> list[str]:
    return sorted({*_installed(group), *modules})


def is_built_in(group: str, name: str, modules: Mapping[str, Path]) -> bool:
    return name not in modules and _installed(group).get(name, "").startswith("uemfs.")


def check(group: str, name: str, modules: Mapping[str, Path]) -> None:
    """Raise ValueError unless there is such a policy. None of its code runs."""
    if name not in names(group, modules):
        raise ValueError(f"no policy is named {name!r}; choose {', '.join(names(group, modules))}")


def load(group: str, name: str, modules: Mapping[str, Path]) -> ModuleType:
    """Raises ValueError if there is no such policy, or if it cannot be imported."""
    check(group, name, modules)
    try:
        if name in modules:
            return _from_file(name, modules[name])
        return importlib.import_module(_installed(group)[name])
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
        raise ValueError(f"the policy {name!r} cannot be loaded: {fault}") from error


@cache
def _from_file(name: str, path: Path) -> ModuleType:
    specification = importlib.util.spec_from_file_location(f"_uemfs_policy_{name}", path)
    if specification is None or specification.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module

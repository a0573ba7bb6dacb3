"""Two rules that keep the source easy to follow. Layers are checked by import-linter."""

import ast
import graphlib
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TWICE = "Cluster", "Job", "Request"  # public names, which cannot change


@pytest.fixture(scope="module")
def modules():
    """By name: the package that each is in, and all its statements."""
    found = {}
    for folder in "uemfs", "registry", "policies":
        for path in (ROOT / folder).rglob("*.py"):
            if path.resolve().is_relative_to((ROOT / folder).resolve()):
                parts = path.relative_to(ROOT).with_suffix("").parts
                name = ".".join(parts if folder == "uemfs" else ("uemfs", *parts))
                statements = list(statements_in(ast.parse(path.read_bytes())))
                found[name.removesuffix(".__init__")] = name.rpartition(".")[0], statements
    assert "uemfs.registry.service" in found
    return found


def statements_in(parent):
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.expr):
            yield node
            yield from statements_in(node)


def test_no_module_imports_itself_through_others(modules):
    """Imports inside functions and under TYPE_CHECKING count too."""
    imports = defaultdict(set)
    for name, (package, statements) in modules.items():
        for node in statements:
            if isinstance(node, ast.Import):
                imports[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                inner = (f"{source}.{alias.name}" for alias in node.names)
                imports[name].update(it if it in modules else source for it in inner)
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        raise AssertionError(" imports ".join(reversed(error.args[1]))) from None


def test_no_class_name_is_defined_twice(modules):
    places = defaultdict(list)
    for name, (_, statements) in modules.items():
        for node in statements:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(name)
    assert {name: it for name, it in places.items() if len(it) > 1 + (name in TWICE)} == {}

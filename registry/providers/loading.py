"""From a table `[providers.NAME]` to its provider."""

import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from uemfs.registry.providers.interface import Provider
from uemfs.registry.providers.options import MAX_NAME_CHARS, BadOption, Options, common

GROUP = "uemfs.providers"


def load(name: str, table: Mapping[str, Any], directory: Path) -> Provider:
    """Raises BadOption."""
    if not re.fullmatch(rf"[a-z][a-z0-9_-]{{0,{MAX_NAME_CHARS - 1}}}", name):
        raise BadOption("", f"name it with up to {MAX_NAME_CHARS} letters, digits, '-' and '_'")
    options = Options(table)
    settings = common(name, options, directory)
    try:
        provider = _class_of(settings.kind)(settings, options)
    except BadOption:
        raise
    except Exception as error:
        raise BadOption("kind", f"the provider {settings.kind} cannot load: {error!r}") from error
    options.refuse_the_rest()
    if settings.keep > provider.most_nodes:
        raise BadOption("keep", f"the provider may have only {provider.most_nodes} at once")
    return provider


def _class_of(kind: str) -> type[Provider]:
    points = {point.name.lower(): point for point in entry_points(group=GROUP)}
    if kind not in points:
        choices = ", ".join(sorted(points))
        raise BadOption("kind", f"no provider is called {kind!r}; set `kind` to one of {choices}")
    found: type[Provider] = points[kind].load()
    return found

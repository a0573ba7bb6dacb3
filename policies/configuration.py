"""The TOML file of `--config`: a registry's own, or one with only `[policy]` and `[queues.*]`."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from math import inf
from pathlib import Path
from typing import Any, Self

import tomlkit
from tomlkit.items import Table

from uemfs.policies.settings import POLICY_KEYS, Settings, check
from uemfs.policies.tables import read_toml

FORMAT = 1

_TABLES = ("policy", "queues")


@dataclass(frozen=True)
class Configuration:
    text: str
    directory: Path
    settings: Settings

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """No path gives the defaults. A fault raises ValueError, naming the key or the line."""
        if path is None:
            return cls("", Path.cwd(), check({}, {}))
        text, document = read_toml(path)
        directory = path.absolute().parent
        try:
            tables = _tables(document)
            settings = check(tables.get("policy", {}), tables.get("queues", {}), directory)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        return cls(text, directory, settings)

    def under(self, discipline: str | None) -> Settings:
        """Its settings, with the discipline of a command line if that gives one."""
        if discipline is None:
            return self.settings
        settings, name = self.settings.naming(discipline)
        if settings.modules != self.settings.modules:
            settings = replace(settings, parameters={})  # even if its name is the configured one
        return settings.with_discipline(name)

    def rewritten(self, settings: Settings, directory: Path | None) -> str:
        """The same file, comments and all, with other values, to be saved in `directory`."""
        document = tomlkit.parse(self.text)
        policy = _child(document, "policy")
        _set(policy, "discipline", settings.discipline)
        parameters = _child(policy, "parameters")
        if settings.discipline != self.settings.discipline:
            parameters.clear()
        for name, value in settings.parameters.items():
            _set(parameters, name, value)
        for name, queue in settings.queues.items():
            if queue.priority != self.settings.queues[name].priority:
                _set(_child(_child(document, "queues"), name), "priority", queue.priority)
        for name, path in settings.modules.items():
            if directory != self.directory or path != self.settings.modules.get(name):
                _set(_child(policy, "modules"), name, str(path))
        return tomlkit.dumps(document)


def text_of(settings: Settings) -> str:
    """A configuration that gives these settings."""
    policy: dict[str, object] = {
        "discipline": settings.discipline,
        "parameters": dict(settings.parameters),
        "modules": {name: str(path.absolute()) for name, path in settings.modules.items()},
        "place": settings.place,
    }
    if settings.zone:
        policy["timezone"] = str(settings.zone)
    if prime := settings.prime:
        policy["prime"] = {"hours": prime.hours.text, "interactive_nodes": prime.interactive_nodes}
    queues = {
        name: {"priority": queue.priority}
        | ({"nodes": queue.nodes} if queue.nodes < inf else {})
        | ({"time": f"{queue.time:f}s"} if queue.time < inf else {})
        | ({"hours": queue.hours.text} if queue.hours else {})
        for name, queue in settings.queues.items()
    }
    return tomlkit.dumps({"policy": policy, "queues": queues})


def _tables(document: Mapping[str, Any]) -> dict[str, Any]:
    """Other keys are a daemon's business, unless they were clearly meant for these tables."""
    tables = {}
    for written, value in document.items():
        key = written.lower()
        if key in tables:
            raise ValueError(f"[{key}] is spelled in two ways; keep to one")
        if key in _TABLES:
            tables[key] = value
        elif key == "format" and value != FORMAT:
            raise ValueError(f"format {value!r} is not the {FORMAT} known here; upgrade uemfs")
        elif key in POLICY_KEYS:
            raise ValueError(f"{written} belongs in the table [policy]")
        elif close := get_close_matches(key, _TABLES, 1, cutoff=0.7):
            raise ValueError(f"{written} is unknown; did you mean {close[0]}?")
    return tables


def _spelling(table: Mapping[str, Any], key: str) -> str:
    return next((written for written in table if written.lower() == key.lower()), key)


def _set(table: MutableMapping[str, Any], key: str, value: object) -> None:
    table[_spelling(table, key)] = value


def _child(table: MutableMapping[str, Any], key: str) -> MutableMapping[str, Any]:
    key = _spelling(table, key)
    if key not in table:
        # Among dotted keys, a new header would capture the lines that follow it.
        headed = isinstance(table, Table) and not table.is_super_table()
        table[key] = {} if headed or key in _TABLES else tomlkit.inline_table()
    child: MutableMapping[str, Any] = table[key]
    return child

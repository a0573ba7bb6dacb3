"""The `[policy]` and `[queues.*]` tables, checked. A fault raises ValueError naming the key."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from difflib import get_close_matches
from math import inf
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar
from zoneinfo import ZoneInfo

from uemfs.model.units import parse_count, parse_duration
from uemfs.policies import plugins
from uemfs.policies.hours import Hours
from uemfs.policies.parameters import PRIORITY, Parameter
from uemfs.policies.queues import Queue

GROUP = "uemfs.disciplines"
PRIORITY_PREFIX = "priority."  # a queue's priority is set and tuned as `priority.NAME`

POLICY_KEYS = ("discipline", "parameters", "modules", "place", "prime", "timezone")
_QUEUE_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Prime:
    hours: Hours
    interactive_nodes: int  # kept from queued jobs in those hours


@dataclass(frozen=True)
class Settings:
    """Picklable: it names the discipline, and each process loads it."""

    discipline: str = "easy"
    parameters: Mapping[str, float] = field(default_factory=dict)  # all, spelled as declared
    queues: Mapping[str, Queue] = field(default_factory=dict)
    prime: Prime | None = None
    zone: tzinfo | None = None  # None is this machine's
    place: str = "pack"
    modules: Mapping[str, Path] = field(default_factory=dict)

    def load(self) -> ModuleType:
        module = plugins.load(GROUP, self.discipline, self.modules)
        declared = getattr(module, "PARAMETERS", {})
        if not callable(getattr(module, "decide", None)):
            raise ValueError(f"{self.discipline} is no discipline: it has no function `decide`")
        if not isinstance(declared, dict) or not all(
            isinstance(name, str) and isinstance(value, Parameter)
            for name, value in declared.items()
        ):
            raise ValueError(f"PARAMETERS of {self.discipline} must map names to Parameter(...)")
        return module

    def declared(self) -> dict[str, Parameter]:
        return dict(getattr(self.load(), "PARAMETERS", {}))

    def tunable(self) -> dict[str, Parameter]:
        """What a search may change."""
        priorities = self._priorities() if getattr(self.load(), "TUNE_PRIORITIES", False) else {}
        return self.declared() | dict.fromkeys(priorities, PRIORITY)

    def values(self) -> dict[str, float]:
        """The parameters and the queues' priorities."""
        return {**self.parameters, **self._priorities()}

    def with_values(self, values: Mapping[str, object], where: str = "") -> Self:
        """Change some of `values()`. The letter case of their names does not matter."""
        ranges = self.declared() | dict.fromkeys(self._priorities(), PRIORITY)
        names = {name.lower(): name for name in ranges}
        parameters, queues = dict(self.parameters), dict(self.queues)
        for key, given in _table(values, where, names, f" to {self.discipline}").items():
            value = _checked(where, names[key], ranges[names[key]].check, given)
            if names[key] in parameters:
                parameters[names[key]] = value
            else:
                name = key.removeprefix(PRIORITY_PREFIX)
                queues[name] = replace(queues[name], priority=int(value))
        return replace(self, parameters=parameters, queues=queues)

    def with_discipline(self, name: str) -> Self:
        """Another discipline begins with its defaults."""
        if name.lower() == self.discipline and self.parameters:
            return self
        other = replace(self, discipline=name.lower())
        return replace(other, parameters={key: p.default for key, p in other.declared().items()})

    def is_open(self, queue: str, now: float) -> bool:
        hours = self.queues[queue].hours if queue in self.queues else None
        return hours is None or hours.include(now, self.zone)

    def kept_nodes(self, now: float) -> tuple[int, float]:
        """How many nodes queued jobs must leave for interactive work, and until when."""
        if self.prime and self.prime.hours.include(now, self.zone):
            return self.prime.interactive_nodes, self.prime.hours.next_change(now, self.zone)
        return 0, now

    def next_change(self, now: float) -> float:
        """When `is_open` or `kept_nodes` next changes, which calls for a new decision."""
        spans = [owner.hours for owner in (*self.queues.values(), self.prime) if owner]
        return min((span.next_change(now, self.zone) for span in spans if span), default=inf)

    def _priorities(self) -> dict[str, int]:
        return {PRIORITY_PREFIX + name: queue.priority for name, queue in self.queues.items()}


def check(policy: object, queues: object, directory: Path = Path()) -> Settings:
    """Check the two parsed tables. Paths in `modules` are relative to `directory`."""
    table = _table(policy, "policy", POLICY_KEYS)
    modules = {
        name: directory / Path(_checked("policy.modules", name, _text, file)).expanduser()
        for name, file in _table(table.get("modules", {}), "policy.modules").items()
    }
    settings = Settings(
        queues={name: _queue(name, keys) for name, keys in _table(queues, "queues").items()},
        prime=_prime(table["prime"]) if "prime" in table else None,
        zone=_optional(table, "policy", "timezone", _zone, None),
        place=_optional(table, "policy", "place", _text, "pack").lower(),
        modules=modules,
    )
    name = _optional(table, "policy", "discipline", _text, "easy")
    settings = _checked("policy", "discipline", settings.with_discipline, name)
    return settings.with_values(table.get("parameters", {}), "policy.parameters")


def _queue(name: str, keys: object) -> Queue:
    where = f"queues.{name}"
    if not _QUEUE_NAME.fullmatch(name):
        raise ValueError(f"queues.{name!r}: a name is up to 63 letters, digits, '_', '.' and '-'")
    table = _table(keys, where, ("nodes", "time", "priority", "hours"))
    return Queue(
        name,
        nodes=_optional(table, where, "nodes", lambda value: parse_count(str(value), 1), inf),
        time=_optional(table, where, "time", _duration, inf),
        priority=_optional(table, where, "priority", lambda value: int(PRIORITY.check(value)), 0),
        hours=_optional(table, where, "hours", _hours, None),
    )


def _prime(keys: object) -> Prime:
    where = "policy.prime"
    table = _table(keys, where, ("hours", "interactive_nodes"))
    if len(table) < 2:
        raise ValueError(f"{where} needs both hours and interactive_nodes")
    hours = _checked(where, "hours", _hours, table["hours"])
    if hours.always:
        raise ValueError(f"{where}.hours: the shift never ends, so wide jobs would never start")
    count = str(table["interactive_nodes"])
    return Prime(hours, _checked(where, "interactive_nodes", parse_count, count))


def _table(
    table: object, where: str, known: Collection[str] | None = None, whose: str = ""
) -> dict[str, Any]:
    """The table with its keys in lower case."""
    if not isinstance(table, Mapping):
        raise ValueError(f"{where} must be a table, begun by [{where}]")
    lowered: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in lowered:
            raise ValueError(f"{_path(where, key)} is given twice; letter case does not matter")
        if known is not None and key.lower() not in known:
            close = get_close_matches(key.lower(), known, 1)
            advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
            advice = advice if known else "it has no parameters"
            raise ValueError(f"{_path(where, key)} is unknown{whose}; {advice}")
        lowered[key.lower()] = value
    return lowered


def _optional(
    table: Mapping[str, Any], where: str, key: str, parse: Callable[[Any], _T], default: _T
) -> _T:
    return _checked(where, key, parse, table[key]) if key in table else default


def _checked(where: str, key: str, parse: Callable[[Any], _T], value: object) -> _T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{_path(where, key)}: {error}") from None


def _path(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r} must be text, in quotes")
    return value


def _hours(value: object) -> Hours:
    return Hours.parse(_text(value))


def _duration(value: object) -> float:
    seconds = parse_duration(str(value))
    if seconds <= 0:
        raise ValueError("no job could run in no time; leave the key out for no limit")
    return seconds


def _zone(value: object) -> tzinfo:
    try:
        return ZoneInfo(_text(value))
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{value!r} is not a time zone such as 'Europe/Stockholm'") from None

"""The `[policy]` and `[queues.*]` tables, checked. A fault raises ValueError naming the key."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import tzinfo
from functools import partial
from math import inf
from pathlib import Path
from types import ModuleType
from typing import Any, Self
from zoneinfo import ZoneInfo

from uemfs.model.query import app_name
from uemfs.model.units import parse_count, parse_duration
from uemfs.policies import plugins
from uemfs.policies.hours import Hours
from uemfs.policies.parameters import PRIORITY, Parameter
from uemfs.policies.queues import Queue
from uemfs.policies.tables import checked, optional, table_of, text
from uemfs.policies.traits import Traits, checked_trait

GROUP = "uemfs.disciplines"
PRIORITY_PREFIX = "priority."  # a queue's priority is set and tuned as `priority.NAME`

POLICY_KEYS = ("discipline", "parameters", "modules", "place", "prime", "timezone", "apps")
_QUEUE_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")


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
    apps: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # fields of Traits

    def load(self) -> ModuleType:
        module = plugins.load(GROUP, self.discipline, self.modules)
        declared = getattr(module, "PARAMETERS", {})
        if not callable(getattr(module, "decide", None)):
            lack = "it has no function `decide(now, waiting, machine, history, values)`"
            raise ValueError(f"{self.discipline} is no discipline: {lack}")
        if not isinstance(declared, dict) or not all(
            isinstance(name, str) and isinstance(value, Parameter)
            for name, value in declared.items()
        ):
            like = "Parameter(default, low, high)"
            raise ValueError(f"PARAMETERS of {self.discipline} must map names to {like}")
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
        for key, given in table_of(values, where, names, f" to {self.discipline}").items():
            value = checked(where, names[key], ranges[names[key]].check, given)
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

    def naming(self, word: str) -> tuple[Self, str]:
        """A policy as a command line gives it, by name or as FILE.py: settings, and its name."""
        if not word.endswith(".py"):
            return self, word.lower()
        path = Path(word).absolute()
        name = path.stem.lower()
        return replace(self, modules={**self.modules, name: path}), name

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
    table = table_of(policy, "policy", POLICY_KEYS)
    modules = {
        name: directory / Path(checked("policy.modules", name, text, file)).expanduser()
        for name, file in table_of(table.get("modules", {}), "policy.modules").items()
    }
    settings = Settings(
        queues={name: _queue(name, keys) for name, keys in table_of(queues, "queues").items()},
        prime=_prime(table["prime"]) if "prime" in table else None,
        zone=optional(table, "policy", "timezone", _zone, None),
        place=optional(table, "policy", "place", text, "pack").lower(),
        modules=modules,
        apps=dict(map(_app, table_of(table.get("apps", {}), "policy.apps").items())),
    )
    name = optional(table, "policy", "discipline", text, "easy")
    settings = checked("policy", "discipline", settings.with_discipline, name)
    return settings.with_values(table.get("parameters", {}), "policy.parameters")


def _queue(name: str, keys: object) -> Queue:
    where = f"queues.{name}"
    if not _QUEUE_NAME.fullmatch(name):
        raise ValueError(f"queues.{name!r}: a name is up to 63 letters, digits, '_', '.' and '-'")
    table = table_of(keys, where, ("nodes", "time", "priority", "hours"))
    return Queue(
        name,
        nodes=optional(table, where, "nodes", lambda value: parse_count(str(value), 1), inf),
        time=optional(table, where, "time", _duration, inf),
        priority=optional(table, where, "priority", lambda value: int(PRIORITY.check(value)), 0),
        hours=optional(table, where, "hours", _hours, None),
    )


def _app(entry: tuple[str, object]) -> tuple[str, dict[str, Any]]:
    name = checked("policy.apps", repr(entry[0]), app_name, entry[0])
    where = f"policy.apps.{name}"
    table = table_of(entry[1], where, [trait.name for trait in fields(Traits)])
    return name, {
        key: checked(where, key, partial(checked_trait, key), value) for key, value in table.items()
    }


def _prime(keys: object) -> Prime:
    where = "policy.prime"
    table = table_of(keys, where, ("hours", "interactive_nodes"))
    if len(table) < 2:
        raise ValueError(f"{where} needs both hours and interactive_nodes")
    hours = checked(where, "hours", _hours, table["hours"])
    if hours.always:
        raise ValueError(f"{where}.hours: the shift never ends, so wide jobs would never start")
    count = str(table["interactive_nodes"])
    return Prime(hours, checked(where, "interactive_nodes", parse_count, count))


def _hours(value: object) -> Hours:
    return Hours.parse(text(value))


def _duration(value: object) -> float:
    seconds = parse_duration(str(value))
    if seconds <= 0:
        raise ValueError("no job could run in no time; leave the key out for no limit")
    return seconds


def _zone(value: object) -> tzinfo:
    try:
        return ZoneInfo(text(value))
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{value!r} is not a time zone such as 'Europe/Stockholm'") from None

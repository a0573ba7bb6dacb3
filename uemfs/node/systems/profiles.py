"""OS profiles, and the TOML tables that they come from. A bad one raises ValueError."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from uemfs.config import file, values
from uemfs.config.table import entries, fields
from uemfs.model.tags import NODE_KEYS, checked_key

FALLBACK = "linux"
PLACEHOLDER = re.compile(r"%\{(\w*)\}")

_FOR_LAUNCHERS = ("cpus", "count", "share", "mem", "procs")
_FOR_CHANGES = ("value", "last_cpus")
_PLACES = ("file", "exists", "cmdline", "command")
_TAKINGS = ("text", "count", "sum")
_ALLOWED_VALUE = re.compile(r"[\w.+:-]{1,64}")


class ValueSource(msgspec.Struct, frozen=True):
    """Where a value is read, and what is made of the text."""

    file: str = ""
    exists: str = ""
    cmdline: str = ""
    command: tuple[str, ...] = ()
    pattern: str = ""
    take: Literal["text", "count", "sum"] = "text"
    default: str | None = None

    def __post_init__(self) -> None:
        if sum(bool(getattr(self, place)) for place in _PLACES) != 1:
            raise ValueError(f"give one of {', '.join(_PLACES)}")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"its pattern is no regular expression ({error})") from None


class OsParameter(ValueSource, frozen=True):
    set: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()


class OsProfile(msgspec.Struct, frozen=True):
    os: str
    detect: ValueSource | None = None
    parameters: dict[str, OsParameter] = {}
    launcher: tuple[str, ...] = ()
    partition: str = ""  # the parameter whose text lists the CPUs of the other kernel
    own_numbering: bool = False  # those ids are not Linux's
    memory: ValueSource | None = None
    busy: ValueSource | None = None


def known(configured: Mapping[str, OsProfile]) -> dict[str, OsProfile]:
    """In the order in which they are tried."""
    rest = (name for name in _built_in() if name not in configured)
    return {**configured, **{name: parse(name, {}) for name in rest}}


def parse(name: str, table: object) -> OsProfile:
    """The table, laid over the built-in profile of that name."""
    name = checked_key(name)
    keys = {"os": name} | _merged(_built_in().get(name, {}), table)
    readers: dict[str, Callable[[Any], Any]] = {
        "os": values.text,
        **dict.fromkeys(
            ("detect", "memory", "busy"), lambda it: ValueSource(**fields(it, _SOURCE))
        ),
        "parameters": lambda it: entries(it, _parameter),
        "launcher": values.words,
        "partition": _plain,
        "own_numbering": values.flag,
    }
    profile = OsProfile(**fields(keys, readers))
    _check(profile)
    return profile


def _parameter(name: str, keys: object) -> OsParameter:
    checked_key(name, NODE_KEYS)
    return OsParameter(**fields(keys, _SOURCE | {"set": values.words, "allow": _allowed}))


def _allowed(value: object) -> tuple[str, ...]:
    return values.words(value if isinstance(value, list) else [value])


def _plain(value: object) -> str:
    """Text that may be empty, and whose blanks count."""
    (text,) = values.words([value])
    return text


def _taking(value: object) -> str:
    if value not in _TAKINGS:
        raise ValueError(f"choose from {', '.join(_TAKINGS)}")
    return str(value)


_SOURCE: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("file", "exists", "cmdline", "pattern"), _plain),
    "command": values.words,
    "take": _taking,
    "default": lambda value: _plain(str(value)),
}


def _check(profile: OsProfile) -> None:
    _check_placeholders(profile.launcher, _FOR_LAUNCHERS, "launcher")
    if profile.busy and profile.busy.command:
        raise ValueError("busy is read every few seconds, so it cannot be a command")
    if profile.partition:
        listing = profile.parameters.get(profile.partition)
        if not listing or listing.take != "count":
            raise ValueError('partition must name a parameter that has take = "count"')
        if not profile.launcher:
            raise ValueError("a partition needs a launcher, or no job would run in it")
    for name, parameter in profile.parameters.items():
        where = f"parameters.{name}"
        _check_placeholders(parameter.set, (*_FOR_CHANGES, *profile.parameters), f"{where}.set")
        if parameter.allow and not parameter.set:
            raise ValueError(f"{where}: allow needs set, the command that changes it")
        for value in parameter.allow:
            is_count = value.isascii() and value.isdigit() and int(value) > 0
            if not _ALLOWED_VALUE.fullmatch(value) or (parameter.take == "count" and not is_count):
                raise ValueError(f"{where}.allow: it cannot have the value {value!r}")


def _check_placeholders(words: tuple[str, ...], names: Collection[str], where: str) -> None:
    for name in PLACEHOLDER.findall(" ".join(words)):
        if name not in names:
            raise ValueError(f"{where}: %{{{name}}} is unknown; choose from {', '.join(names)}")


def _merged(base: Mapping[str, Any], table: object) -> dict[str, Any]:
    """A source that is given anew replaces the old one, rather than joining it."""

    def merged(key: str, value: object) -> object:
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        return _merged(base[key], value) if both_tables else value

    changes = entries(table, merged)
    is_moved = not changes.keys().isdisjoint(_PLACES)
    return {key: it for key, it in base.items() if not (is_moved and key in _PLACES)} | changes


@cache
def _built_in() -> dict[str, Any]:
    return file.read(Path(__file__).with_name("built_in.toml")).contents

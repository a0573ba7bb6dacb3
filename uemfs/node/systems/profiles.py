"""OS profiles, and the TOML tables that they come from. A bad one raises ValueError."""

import re
import shlex
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from uemfs.model.tags import NODE_KEYS, checked_key

FALLBACK = "linux"
PLACEHOLDER = re.compile(r"%\{(\w*)\}")

_FOR_LAUNCHERS = ("cpus", "count", "share", "mem", "procs")
_FOR_CHANGES = ("value", "last_cpus")
_PLACES = ("file", "exists", "cmdline", "command")
_COMMANDS = ("launcher", "command", "set")
_ALLOWED_VALUE = re.compile(r"[\w.+:-]{1,64}")
_T = TypeVar("_T", bound=msgspec.Struct)


class Source(msgspec.Struct, frozen=True):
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


class Parameter(Source, frozen=True):
    set: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()


class OsProfile(msgspec.Struct, frozen=True):
    os: str
    detect: Source | None = None
    parameters: dict[str, Parameter] = {}
    launcher: tuple[str, ...] = ()
    partition: str = ""  # the parameter whose text lists the CPUs of the other kernel
    own_numbering: bool = False  # those ids are not Linux's
    memory: Source | None = None
    busy: Source | None = None


def known(configured: Mapping[str, OsProfile]) -> dict[str, OsProfile]:
    """In the order in which they are tried."""
    rest = (name for name in _built_in() if name not in configured)
    return {**configured, **{name: parse(name, {}) for name in rest}}


def parse(name: str, table: object) -> OsProfile:
    """The table, laid over the built-in profile of that name."""
    name = checked_key(name)
    keys = _merged(_built_in().get(name, {}), _lowered(table))
    for key in ("detect", "memory", "busy"):
        if key in keys:
            keys[key] = _convert(keys[key], Source, f"{key}: ")
    keys["parameters"] = {
        checked_key(key, NODE_KEYS): _convert(value, Parameter, f"parameters.{key}: ")
        for key, value in _lowered(keys.get("parameters", {})).items()
    }
    profile = _convert({"os": name} | keys, OsProfile, "")
    _check(profile)
    return profile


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


def _convert(table: object, kind: type[_T], where: str) -> _T:
    try:
        keys = _lowered(table)
        for key, value in keys.items():
            if key not in kind.__struct_fields__:
                close = get_close_matches(key, kind.__struct_fields__, 1)
                advice = ", ".join(close or kind.__struct_fields__)
                raise ValueError(f"unknown key {key!r}; did you mean {advice}?")
            keys[key] = _as_typed(key, value)
        return msgspec.convert(keys, kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(where + str(error).replace("`$.", "`")) from None


def _as_typed(key: str, value: object) -> object:
    if key in _COMMANDS and isinstance(value, str):
        value = shlex.split(value)
    if key in (*_COMMANDS, "allow"):
        value = [str(each) for each in (value if isinstance(value, list) else [value])]
    if "\\x00" in repr(value):
        raise ValueError(f"{key} cannot hold a NUL")
    return str(value) if key == "default" else value


def _lowered(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f'expected a table, such as {{ file = "/sys/..." }}, found {table!r}')
    return {key.lower(): value for key, value in table.items()}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A source that is given anew replaces the old one, rather than joining it."""
    is_moved = not changes.keys().isdisjoint(_PLACES)
    merged = {key: value for key, value in base.items() if not (is_moved and key in _PLACES)}
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], _lowered(value)) if both_tables else value
    return merged


@cache
def _built_in() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("built_in.toml").read_text())

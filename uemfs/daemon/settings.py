"""The keys of a configuration file, and how each one's value is read. Bad ones raise ValueError."""

import re
from collections.abc import Callable
from typing import Any

from uemfs.model import tags, units
from uemfs.model.names import server_name
from uemfs.node.systems import profiles

FORMAT = 1
MAX_TABLE_KEYS = tags.MAX_TAGS
MAX_DEVICES = 65536  # declared CPUs or GPUs; each has an id in the node's ledger

_HOST_PORT = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)
_PLAUSIBLE_TAGS = ("format", "level", "socket")
_TYPE_NAMES = {
    str: "text in quotes",
    int: "a whole number",
    float: "a fraction",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def is_address(server: str) -> bool:
    """Whether a `parent` or one of `peers` is given by address, and not by name."""
    return ":" in server


def duration(value: Any) -> float:
    return units.parse_duration(str(_typed(value, str, int, float)))


def _typed(value: Any, *wanted: type) -> Any:
    if type(value) not in wanted:
        found = _TYPE_NAMES.get(type(value), "a date or time")
        raise ValueError(f"expected {_TYPE_NAMES[wanted[0]]}, found {found}")
    return value


def _text(value: Any) -> str:
    text: str = _typed(value, str).strip()
    if not text or "\0" in text:
        raise ValueError("it cannot be empty or hold a NUL; remove the line for the default")
    return text


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) else [value]))


def _count(least: int, most: int = 2**63 - 1) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        count = units.parse_count(str(_typed(value, int, str, float)), least)
        if count > most:
            raise ValueError(f"it may be {most} at most")
        return count

    return read


def _size(value: Any) -> int:
    return _count(1)(units.parse_size(str(_typed(value, str, int))))


def _format(value: Any) -> int:
    if _count(1)(value) > FORMAT:
        raise ValueError(f"this uemfs reads format {FORMAT}, not {value}; upgrade it")
    return FORMAT


def _host_port(value: Any) -> str:
    match = _HOST_PORT.fullmatch(_text(value))
    if not match or int(match[1]) > 65535:
        raise ValueError(f"{value!r} is not HOST:PORT; write it like 10.0.0.1:7565 or [::1]:7565")
    return match[0]


def _servers(value: Any) -> tuple[str, ...]:
    def read(text: str) -> str:
        return _host_port(text) if is_address(text) or "." in text else server_name(text)

    return tuple(map(read, _texts(value)))


def _interfaces(value: Any) -> tuple[str, ...]:
    if value == []:
        raise ValueError("name at least one, or set `zeroconf = false`")
    return _texts(value)


def _tag(entry: tuple[str, Any]) -> dict[str, str]:
    # A line added at the end of a file lands in its last table, where it would do nothing.
    key = entry[0].lower()
    if key in READERS and key not in {*_PLAUSIBLE_TAGS, *tags.NODE_KEYS}:
        raise ValueError("this is a setting and no tag; move it above the first [table]")
    return tags.from_config(dict([entry]))


def _counter(entry: tuple[str, Any]) -> dict[str, int]:
    return {tags.checked_key(entry[0], tags.NODE_KEYS): _count(0)(entry[1])}


def _queue(entry: tuple[str, Any]) -> dict[str, Any]:
    limits = _typed(entry[1], dict)
    return {entry[0].lower(): {key.lower(): value for key, value in limits.items()}}


READERS: dict[str, Callable[[Any], Any]] = {
    "format": _format,
    "name": lambda value: server_name(_text(value)),
    "state": _text,
    "socket": _text,
    "listen": _host_port,
    "certificate": _text,
    "parent": _servers,
    "peers": _servers,
    "level": _count(1),
    "zeroconf": lambda value: _typed(value, bool),
    "interfaces": _interfaces,
    "cpus": _count(1, MAX_DEVICES),
    "first_cpu": _count(0, MAX_DEVICES),
    "mem": _size,
    "gpus": _count(0, MAX_DEVICES),
    "sysroot": _text,
    "os_profile": lambda value: _text(value).lower(),
    "noise_interval": duration,
    "spool_quota": _size,
    "stage_cache": _size,
    "kill_grace": duration,
    "idle_release": duration,
    "lost_after": duration,
    "hold_grace": duration,
    "retention": duration,
    "trace_quota": lambda value: _count(0)(units.parse_size(str(_typed(value, str, int)))),
}

# Each reads one (key, value) of its table, so that an error can name that key's line.
TABLES: dict[str, Callable[[tuple[str, Any]], dict[str, Any]]] = {
    "tags": _tag,
    "counters": _counter,
    "policy": lambda entry: {entry[0].lower(): entry[1]},
    "queues": _queue,
    "providers": lambda entry: {entry[0].lower(): _typed(entry[1], dict)},
    "systems": lambda entry: {entry[0].lower(): profiles.parse(*entry)},
}

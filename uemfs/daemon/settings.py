"""The keys of a configuration file, and how each one's value is read. Bad ones raise ValueError."""

import os
import re
from collections.abc import Callable
from typing import Any

from uemfs.model import tags, units
from uemfs.model.names import server_name
from uemfs.node.systems import profiles

FORMAT = 1
MAX_TABLE_KEYS = tags.MAX_TAGS
DEFAULT_PORTS = {"node": 7564, "registry": 7565}
LEAST_BARE_MEM = 16 << 20  # a smaller number with no unit was meant as megabytes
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


def field_of(key: str) -> str:
    """Its name in `Config`."""
    return f"{key}_s" if READERS.get(key) in (_duration, _patience) else key


def _duration(value: Any) -> float:
    text = str(_typed(value, str, int, float))
    return 0 if text == "0" else units.parse_duration(text)


def is_misplaced(key: str) -> bool:
    """Whether that key of a table was surely meant as a setting."""
    return key.lower() in READERS and key.lower() not in _PLAUSIBLE_TAGS


def _refuse_misplaced(key: str) -> None:
    """A line added at the end of a file lands in its last table, where it would do nothing."""
    if is_misplaced(key):
        raise ValueError("this is a setting of the daemon; move it above the first [table]")


def _patience(value: Any) -> float:
    if seconds := _duration(value):
        return seconds
    raise ValueError('zero would mean at once; for never, write a long time such as "3650d"')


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
    return tuple(map(_text, value if isinstance(value, list) else _text(value).split(",")))


def _path(value: Any) -> str:
    path = os.path.expanduser(_text(value))
    if re.search(r"^~|(^|/)\$", path):
        raise ValueError("only a ~ that stands for a user's home is expanded; write the path out")
    return path


def _count(least: int, most: int = 2**63 - 1) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        count = units.parse_count(str(_typed(value, int, str, float)), least)
        if count > most:
            raise ValueError(f"it may be {most} at most")
        return count

    return read


def _size(value: Any) -> int:
    return _count(1)(units.parse_size(str(_typed(value, str, int))))


def _memory(value: Any) -> int:
    if (size := _size(value)) < LEAST_BARE_MEM and str(value).strip().isdigit():
        raise ValueError(f'that is {size} bytes; give a unit, as in "{size}M" or "{size}G"')
    return size


def _format(value: Any) -> int:
    if _count(1)(value) > FORMAT:
        raise ValueError(f"this uemfs reads format {FORMAT}, not {value}; upgrade it")
    return FORMAT


def _host_port(value: Any) -> str:
    match = _HOST_PORT.fullmatch(_text(str(value) if type(value) is int else value))
    if not match or int(match[1]) > 65535:
        raise ValueError(f"{value!r} is not HOST:PORT; write it like 10.0.0.1:7565 or [::1]:7565")
    return match[0]


def _servers(value: Any) -> tuple[str, ...]:
    def read(text: str) -> str:
        if is_address(text):
            return _host_port(text)
        return (
            _host_port(f"{text}:{DEFAULT_PORTS['registry']}") if "." in text else server_name(text)
        )

    return tuple(map(read, _texts(value)))


def _interfaces(value: Any) -> tuple[str, ...]:
    if value == []:
        raise ValueError("name at least one, or set `zeroconf = false`")
    return _texts(value)


def _tag(entry: tuple[str, Any]) -> dict[str, str]:
    _refuse_misplaced(entry[0])
    return tags.from_config(dict([entry]))


def _counter(entry: tuple[str, Any]) -> dict[str, int]:
    _refuse_misplaced(entry[0])
    return {tags.checked_key(entry[0], tags.NODE_KEYS): _count(0)(entry[1])}


def _policy(entry: tuple[str, Any]) -> dict[str, Any]:
    _refuse_misplaced(entry[0])
    return {entry[0].lower(): entry[1]}


def _queue(entry: tuple[str, Any]) -> dict[str, Any]:
    limits = _typed(entry[1], dict)
    return {entry[0].lower(): {key.lower(): value for key, value in limits.items()}}


READERS: dict[str, Callable[[Any], Any]] = {
    "format": _format,
    "name": lambda value: server_name(_text(value)),
    "state": _path,
    "socket": _path,
    "listen": _host_port,
    "certificate": _path,
    "parent": _servers,
    "peers": _servers,
    "level": _count(1),
    "zeroconf": lambda value: _typed(value, bool),
    "interfaces": _interfaces,
    "cpus": _count(1, MAX_DEVICES),
    "first_cpu": _count(0, MAX_DEVICES),
    "mem": _memory,
    "gpus": _count(0, MAX_DEVICES),
    "sysroot": _path,
    "os_profile": lambda value: _text(value).lower(),
    "noise_interval": _duration,
    "spool_quota": _size,
    "stage_cache": _size,
    "kill_grace": _duration,
    "idle_release": _patience,
    "lost_after": _patience,
    "hold_grace": _duration,
    "retention": _patience,
    "trace_quota": lambda value: _count(0)(units.parse_size(str(_typed(value, str, int)))),
}

# Each reads one (key, value) of its table, so that an error can name that key's line.
TABLES: dict[str, Callable[[tuple[str, Any]], dict[str, Any]]] = {
    "tags": _tag,
    "counters": _counter,
    "policy": _policy,
    "queues": _queue,
    "providers": lambda entry: {entry[0].lower(): _typed(entry[1], dict)},
    "systems": lambda entry: {entry[0].lower(): profiles.parse(*entry)},
}

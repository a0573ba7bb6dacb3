"""Reading TOML files and their tables. A fault raises ValueError, naming the key or the line."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

MAX_BYTES = 1 << 20

_T = TypeVar("_T")


def read_toml(path: Path) -> tuple[str, dict[str, Any]]:
    """Its text, and what that says."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path}: it has over {MAX_BYTES} bytes, too many for a configuration")
    try:
        content = data.decode("utf-8-sig").replace("\r\n", "\n")
        return content, tomllib.loads(content)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not TOML: {error}") from None


def table_of(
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


def optional(
    table: Mapping[str, Any], where: str, key: str, parse: Callable[[Any], _T], default: _T
) -> _T:
    return checked(where, key, parse, table[key]) if key in table else default


def checked(where: str, key: str, parse: Callable[[Any], _T], value: object) -> _T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"{_path(where, key)}: {error}") from None


def _path(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r} must be text, in quotes")
    return value

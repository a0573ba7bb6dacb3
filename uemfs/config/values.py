"""The kinds of value in a table. A bad one raises ValueError.

Quotes around a number or a duration make no difference.
"""

import shlex
from collections.abc import Mapping
from math import inf
from typing import Any

from uemfs.model import units

LEAST_BARE_MEMORY = 16 << 20  # a smaller number with no unit was meant as megabytes
MOST_MONTHS_OF_A_JOB = 6  # so a limit of 10M can only be minutes

_FLAGS = {"true": True, "false": False}
_KINDS = (
    (bool, "true or false"),
    (str, "text"),
    (int, "a whole number"),
    (float, "a fraction"),
    (list, "a list"),
    (Mapping, "a table"),
)


def table(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise _unexpected(value, "a table, begun by a line in [brackets]")
    return value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise _unexpected(value, "text in quotes")
    if not value.strip() or "\0" in value:
        raise ValueError("it cannot be empty or hold a NUL; remove the line for the default")
    return value.strip()


def words(value: object) -> tuple[str, ...]:
    """A list, or text that is split as a shell would."""
    given = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(given, list):
        raise _unexpected(value, 'a list of words, like ["-p", "debug"]')
    found = tuple(spelling(word, "a word") for word in given)
    if any("\0" in word for word in found):
        raise ValueError("a word cannot hold a NUL")
    return found


def flag(value: object) -> bool:
    if str(value).lower() not in _FLAGS:
        raise _unexpected(value, "true or false")
    return _FLAGS[str(value).lower()]


def count(value: object, least: int = 0, most: int = 2**63 - 1) -> int:
    found = units.parse_count(spelling(value, "a whole number"), least)
    if found > most:
        raise ValueError(f"it may be {most} at most")
    return found


def number(value: object, least: float = -inf, most: float = inf) -> float:
    written = spelling(value, "a number")
    try:
        found = value if type(value) is int else float(written)
    except ValueError:
        raise ValueError(f"{written!r} is not a number; write it like 2 or 0.5") from None
    if not least <= found <= most:
        raise ValueError(f"{written} is outside its range, {least:g} to {most:g}")
    return found


def size(value: object, least: int = 1) -> int:
    written = spelling(value, 'a size, like "4G"').strip()
    found = units.parse_size(written)
    if written[-1].isdigit() and found != units.quantity(written):
        raise ValueError(f'there are no fractions of a byte; give a unit, as in "{written}G"')
    return count(found, least)


def memory(value: object) -> int:
    if (found := size(value)) < LEAST_BARE_MEMORY and str(value).strip()[-1].isdigit():
        raise ValueError(f'that is {found} bytes; give a unit, as in "{found}M" or "{found}G"')
    return found


def duration(value: object, most_months: float = 0) -> float:
    """Seconds. Zero alone needs no unit. `most_months` is as for `units.parse_duration`."""
    written = spelling(value, 'a duration, like "90s"')
    return 0 if written.strip() == "0" else units.parse_duration(written, most_months)


def positive_duration(value: object, most_months: float = 0) -> float:
    if seconds := duration(value, most_months):
        return seconds
    raise ValueError('zero would mean at once; for never, write a long time such as "3650d"')


def time_limit(value: object) -> float:
    return positive_duration(value, most_months=MOST_MONTHS_OF_A_JOB)


def format_version(value: object, newest: int) -> int:
    if count(value, 1) > newest:
        raise ValueError(f"this uemfs reads format {newest}, not {value}; upgrade it")
    return newest


def spelling(value: object, wanted: str) -> str:
    """A single value as it is written, less its quotes."""
    if isinstance(value, bool | list | Mapping):
        raise _unexpected(value, wanted)
    return str(value)


def _unexpected(value: object, wanted: str) -> ValueError:
    found = next((name for kind, name in _KINDS if isinstance(value, kind)), "a date or time")
    return ValueError(f"expected {wanted}, found {found}")

"""One path element of a query, as a test on `info`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from uemfs.model.tags import checked_key, comparable
from uemfs.model.units import quantity

MAX_REGEX_BYTES = 1 << 20

Value = str | float

_OPERATOR = re.compile(r"!=|=|~")
_VERSION = re.compile(r"v?(\d{1,9}(?:\.\d{1,9})*)", re.IGNORECASE | re.ASCII)
_SECOND_TERM = re.compile(r"[,;\s][\w.:-]{1,64}(?:!=|=|~)")


@lru_cache(maxsize=4096)
def values_of(key: str, text: str) -> frozenset[Value]:
    """What a tag is matched by: each element, if it is a list."""
    return frozenset(comparable(key, element) for element in text.split(","))


@dataclass(frozen=True, slots=True)
class Term:
    text: str
    key: str

    def holds(self, info: Mapping[str, str]) -> bool:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class OneOf(Term):
    values: frozenset[Value]

    def holds(self, info: Mapping[str, str]) -> bool:
        text = info.get(self.key)
        return text is not None and not self.values.isdisjoint(values_of(self.key, text))


@dataclass(frozen=True, slots=True)
class Between(Term):
    low: float
    high: float = math.inf

    def contains(self, value: Value) -> bool:
        return not isinstance(value, str) and self.low <= value <= self.high

    def holds(self, info: Mapping[str, str]) -> bool:
        return any(map(self.contains, values_of(self.key, info.get(self.key, ""))))


@dataclass(frozen=True, slots=True)
class Versions(Term):
    """A range in which 12.10 follows 12.9. Each end includes the versions that begin with it."""

    low: tuple[int, ...]  # empty if it is open
    high: tuple[int, ...]

    def holds(self, info: Mapping[str, str]) -> bool:
        zeros = (0,) * max(len(self.low), len(self.high))
        found = filter(None, map(_version, info.get(self.key, "").split(",")))
        padded = (it + zeros for it in found)
        return any(self.low <= it and it[: len(self.high)] <= self.high for it in padded)


@dataclass(frozen=True, slots=True)
class WordTerm(Term):
    """Some tag has this name or this value."""

    def holds(self, info: Mapping[str, str]) -> bool:
        return self.key in info or any(
            comparable(key, self.text) in values_of(key, text) for key, text in info.items()
        )


@dataclass(frozen=True, slots=True)
class Pattern(Term):
    regex: Any

    def holds(self, info: Mapping[str, str]) -> bool:
        text = info.get(self.key)
        if text is None:
            return False
        return any(self.regex.search(part) for part in {text, *text.split(",")})


@dataclass(frozen=True, slots=True)
class Not(Term):
    term: Term

    def holds(self, info: Mapping[str, str]) -> bool:
        return not self.term.holds(info)


def has_operator(text: str) -> bool:
    return _OPERATOR.search(text) is not None


def split(text: str) -> tuple[str, str, str]:
    """Key, operator and value; a bare word has neither of the last two."""
    operator = _OPERATOR.search(text)
    key = text[: operator.start()] if operator else text
    if "<" in key or ">" in key:
        raise ValueError("there is no < or >; write a range such as load=..0.5 or cpus=8..")
    if not operator:
        return key.lower(), "", ""
    value = text[operator.end() :]
    if not value:
        raise ValueError(f"a value must follow the {operator.group()}")
    if value.startswith("="):
        raise ValueError("write one = sign")
    if operator.group() != "~" and _SECOND_TERM.search(value):  # else it would be passed over
        raise ValueError("put a / between terms, as in os=mos/num=2; to match such text, use ~")
    return checked_key(key), operator.group(), value


def parse_term(text: str) -> Term:
    key, operator, value = split(text)
    if not operator:
        return WordTerm(text, key)
    if operator == "~":
        return Pattern(text, key, _compile(value, ignore_case=key != "user"))
    term = _between(text, key, value) if ".." in value else OneOf(text, key, values_of(key, value))
    return Not(text, key, term) if operator == "!=" else term


def _between(text: str, key: str, value: str) -> Term:
    first, _, last = value.partition("..")
    low = quantity(first) if first else -math.inf
    high = quantity(last) if last else math.inf
    term: Between | Versions
    if low is not None and high is not None and (first or last):
        term, is_empty = Between(text, key, low, high), low > high
    elif (first or last) and all(_VERSION.fullmatch(it) for it in (first, last) if it):
        term = Versions(text, key, _version(first), _version(last))
        is_empty = term.low[: len(term.high)] > term.high
    else:
        raise ValueError(
            "a range is two numbers, as in 8..16, or one, as in 8.. or ..16; for versions, v12.2.."
        )
    if is_empty:
        raise ValueError("the range is empty; put the smaller number first")
    return term


def _version(text: str) -> tuple[int, ...]:
    """Empty if it is none. A suffix, as in 5.14.0-427.el9, is passed over."""
    match = _VERSION.match(text)
    return tuple(map(int, match[1].split("."))) if match else ()


def _compile(pattern: str, ignore_case: bool) -> Any:
    import re2  # linear in time; loaded only by the daemons that meet a pattern

    options = re2.Options()
    options.case_sensitive = not ignore_case
    options.log_errors = False
    options.max_mem = MAX_REGEX_BYTES
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0]
        detail = cause.decode(errors="replace") if isinstance(cause, bytes) else cause
        raise ValueError(f"that is no regular expression ({detail})") from None

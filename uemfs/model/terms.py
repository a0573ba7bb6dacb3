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
class Word(Term):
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
        return Word(text, key)
    if operator == "~":
        return Pattern(text, key, _compile(value, ignore_case=key != "user"))
    term = _between(text, key, value) if ".." in value else OneOf(text, key, values_of(key, value))
    return Not(text, key, term) if operator == "!=" else term


def _between(text: str, key: str, value: str) -> Term:
    first, _, last = value.partition("..")
    low = quantity(first) if first else -math.inf
    high = quantity(last) if last else math.inf
    if low is None or high is None or not (first or last):
        raise ValueError("a range is two numbers, as in 8..16, or one, as in 8.. or ..16")
    if low > high:
        raise ValueError("the range is empty; put the smaller number first")
    return Between(text, key, low, high)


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

"""The terms of a query path, sorted into what they test and what they ask for."""

import errno
import re
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from uemfs.model.term_table import CONDITIONS, DEPENDENCIES, FIRST_TERMS, TERMS, NodeRange
from uemfs.model.terms import Between, OneOf, Term, parse_term, split
from uemfs.model.units import parse_count, parse_size, quantity

MAX_TERMS = 64
MAX_TERM_CHARS = 4096
MIN_MEM_BYTES = 1 << 20

COUNTERS = frozenset({"cpus", "mem", "gpus"})

Terms = tuple[str, ...]

_SLASH = re.compile("%2f", re.IGNORECASE)
_SPECIAL = re.compile(r"[\\.^$|?*+()\[\]{}]")  # in a regular expression
_NUM_RANGE = re.compile(r"num=.*\.\.", re.IGNORECASE)
_PREFER = "prefer:"
_REQUESTS = {name: term for name, term in TERMS.items() if term.parse}


@dataclass
class Query:
    """`parse` caches these, so they must not be changed."""

    terms: Terms
    filters: list[Term] = field(default_factory=list)
    preferred: list[Term] = field(default_factory=list)
    searches: list[Term] = field(default_factory=list)  # every term as a test, for proc/query
    amounts: dict[str, int] = field(default_factory=lambda: {"cpus": 1})
    whole: bool = False  # cpus=all
    has_cpus: bool = False  # a term says how many
    mem_like: str | None = None  # from mem=auto:NAME, and empty for mem=auto
    requests: dict[str, Any] = field(default_factory=dict)  # by name; see `term_table.py`

    @cached_property
    def num(self) -> int:
        """The nodes that it starts with."""
        num = self.requests.get("num", 1)
        return num.least if isinstance(num, NodeRange) else int(num)

    @cached_property
    def most(self) -> int:
        """The nodes that it may grow to."""
        num = self.requests.get("num", 1)
        return num.most if isinstance(num, NodeRange) else int(num)

    @cached_property
    def time_s(self) -> float | None:
        return self.requests.get("time")

    @cached_property
    def predecessors(self) -> frozenset[str]:
        return frozenset(job for key in DEPENDENCIES for job in self.requests.get(key, ()))

    @cached_property
    def has_conditions(self) -> bool:
        return not CONDITIONS.isdisjoint(self.requests)

    @cached_property
    def has_deadline(self) -> bool:
        return "deadline" in self.requests

    @cached_property
    def needs(self) -> Terms:
        """The terms that are left to satisfy once its conditions are met."""
        # Growing is its home's affair, so a registry of any release can place it.
        terms = (term for term in self.terms if not is_condition(term))
        return tuple(f"num={self.num}" if _NUM_RANGE.match(it) else it for it in terms)

    @cached_property
    def spot(self) -> bool:
        return "spot" in self.requests

    @cached_property
    def malleable(self) -> bool:
        return "malleable" in self.requests

    @cached_property
    def inside(self) -> str:
        return str(self.requests.get("in") or self.requests.get("beside", ""))

    @cached_property
    def app(self) -> str:
        return str(self.requests.get("app", ""))

    def __str__(self) -> str:
        return "/".join(self.terms) or "any node"


def path_element(value: str) -> str:
    return value.replace("/", "%2F")


def is_condition(term: str) -> bool:
    key, equals, value = term.lower().partition("=")
    return key in CONDITIONS and bool(equals) and not _is_range(key, value)


def as_tests(terms: Terms, keys: Container[str]) -> Terms:
    """With each `KEY=VALUE` of those keys in a form that tests a tag, though KEY is a term."""

    def as_test(term: str) -> str:
        key, equals, value = term.partition("=")
        if not equals or key.lower() not in keys or ".." in value:
            return term
        if quantity(value) is not None:
            return f"{key}={value}..{value}"
        choices = _SPECIAL.sub(r"\\\g<0>", value).replace(",", "|")
        return f"{key}~^({choices})$"

    return tuple(map(as_test, terms))


@lru_cache(maxsize=256)
def parse(terms: Terms, counters: frozenset[str] = COUNTERS) -> Query:
    """`counters` are the keys whose terms reserve an amount. Raises EINVAL or E2BIG."""
    if len(terms) > MAX_TERMS or any(len(term) > MAX_TERM_CHARS for term in terms):
        raise OSError(
            errno.E2BIG, f"a query may have {MAX_TERMS} terms of {MAX_TERM_CHARS} characters"
        )
    query = Query(terms)
    for term in terms:
        try:
            _add(query, _SLASH.sub("/", term.encode().decode()), counters)
        except UnicodeError:
            raise OSError(errno.EINVAL, f"bad term {term!r}: it is not UTF-8") from None
        except ValueError as error:
            raise OSError(errno.EINVAL, f"bad term {term!r}: {error}") from None
    if "beside" in query.requests:
        if query.has_cpus or query.whole or len(query.amounts) > 1 or "in" in query.requests:
            fault = "beside= shares all that the other job has; for a part of that, use in="
            raise OSError(errno.EINVAL, fault)
        query.amounts["cpus"] = 0
    return query


def _add(query: Query, text: str, counters: frozenset[str]) -> None:
    if text.lower().startswith(_PREFER):
        query.preferred.append(_preference(text[len(_PREFER) :], counters))
        return
    key, operator, value = split(text)
    is_request = key in _REQUESTS and operator == ("=" if _REQUESTS[key].value else "")
    if is_request and not _is_range(key, value):
        _add_request(query, text, key, value)
    elif operator == "=" and key == "cpus" and value.lower() == "all":
        query.whole = True
    elif operator == "=" and key == "mem" and value.partition(":")[0].lower() == "auto":
        query.mem_like = value.partition(":")[2]
    elif operator == "=" and key in counters and _is_single(value):
        amount = _amount(key, value)
        query.amounts[key] = max(amount, query.amounts.get(key, 0))
        query.has_cpus |= key == "cpus"
        query.searches.append(Between(text, key, amount))
    else:
        query.filters.append(parse_term(text))
        query.searches.append(query.filters[-1])


def _add_request(query: Query, text: str, key: str, value: str) -> None:
    spec, earlier = _REQUESTS[key], query.requests.get(key)
    assert spec.parse
    parsed = spec.parse(value)
    if earlier is not None and not spec.merge and earlier != parsed:
        raise ValueError(f"the path already says {key}={earlier}")
    merged = spec.merge(earlier, parsed) if spec.merge and earlier is not None else parsed
    query.requests[key] = merged
    is_number = value and isinstance(parsed, int | float)  # `info` has time=600 for time=10m
    query.searches.append(OneOf(text, key, frozenset({parsed})) if is_number else parse_term(text))


def _is_range(key: str, value: str) -> bool:
    """A tag may have the name of a later term, and a range still tests that tag."""
    return ".." in value and key not in FIRST_TERMS


def _is_single(value: str) -> bool:
    return ".." not in value and "," not in value


def _preference(text: str, counters: frozenset[str]) -> Term:
    key, operator, value = split(text)
    if not key or (key in _REQUESTS and key in FIRST_TERMS) or key.startswith(_PREFER):
        raise ValueError("prefer: must be followed by a test of a node, as in prefer:os=mos")
    if operator == "=" and key in counters and _is_single(value):
        return Between(text, key, _amount(key, value))
    return parse_term(text)


def _amount(key: str, value: str) -> int:
    if key != "mem":
        return parse_count(value, least=1 if key == "cpus" else 0)
    size = parse_size(value)
    if 0 < size < MIN_MEM_BYTES:
        raise ValueError(f"no program runs in {size} bytes; give a unit, as in 512M or 4G")
    return size

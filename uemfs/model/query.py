"""The terms of a query path, sorted into what they test and what they ask for."""

import errno
import re
from dataclasses import dataclass, field
from functools import lru_cache

from uemfs.model.names import is_job_id
from uemfs.model.terms import Between, OneOf, Term, WordTerm, parse_term, split
from uemfs.model.units import parse_count, parse_duration, parse_size

MAX_TERMS = 64
MAX_TERM_CHARS = 4096
MIN_MEM_BYTES = 1 << 20

COUNTERS = frozenset({"cpus", "mem", "gpus"})

Terms = tuple[str, ...]

_SLASH = re.compile("%2f", re.IGNORECASE)
_APP = re.compile(r"[\w.+-]{1,64}")
_PREFER = "prefer:"


@dataclass
class Query:
    """Shared between its users, who must not change it."""

    terms: Terms
    filters: list[Term] = field(default_factory=list)
    preferred: list[Term] = field(default_factory=list)
    searches: list[Term] = field(default_factory=list)  # every term as a test, for proc/query
    amounts: dict[str, int] = field(default_factory=lambda: {"cpus": 1})
    whole: bool = False
    has_cpus: bool = False  # a term says how many
    num: int = 1
    time_s: float | None = None
    after: tuple[str, ...] = ()
    spot: bool = False
    malleable: bool = False
    choices: dict[str, str] = field(default_factory=dict)  # in, queue, app and policy

    @property
    def inside(self) -> str:
        return self.choices.get("in", "")

    @property
    def app(self) -> str:
        return self.choices.get("app", "")

    def __str__(self) -> str:
        return "/".join(self.terms) or "any node"


def path_element(value: str) -> str:
    return value.replace("/", "%2F")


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
    return query


def _add(query: Query, text: str, counters: frozenset[str]) -> None:
    if text.lower().startswith(_PREFER):
        query.preferred.append(_preference(text[len(_PREFER) :], counters))
        return
    key, operator, value = split(text)
    if key in ("spot", "malleable") and not operator:
        setattr(query, key, True)
        query.searches.append(WordTerm(text, key))
    elif operator == "=" and key in _REQUESTS:
        query.searches.append(_REQUESTS[key](query, text, key, value))
    elif operator == "=" and key == "cpus" and value.lower() == "all":
        query.whole = True
    elif operator == "=" and key in counters and _is_single(value):
        amount = _amount(key, value)
        query.amounts[key] = max(amount, query.amounts.get(key, 0))
        query.has_cpus |= key == "cpus"
        query.searches.append(Between(text, key, amount))
    else:
        query.filters.append(parse_term(text))
        query.searches.append(query.filters[-1])


def _is_single(value: str) -> bool:
    return ".." not in value and "," not in value


def _preference(text: str, counters: frozenset[str]) -> Term:
    key, operator, value = split(text)
    if not key or key in _REQUESTS or key.startswith(_PREFER):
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


def _num(query: Query, text: str, key: str, value: str) -> Term:
    query.num = parse_count(value, least=1)
    return _choice(query, text, key, str(query.num))


def _time(query: Query, text: str, key: str, value: str) -> Term:
    seconds = parse_duration(value)
    if seconds <= 0:
        raise ValueError("a time limit must be above zero")
    query.time_s = min(seconds, query.time_s or seconds)
    return OneOf(text, key, frozenset({seconds}))


def _after(query: Query, text: str, key: str, value: str) -> Term:
    query.after += tuple(map(_job_id, value.split(",")))
    return parse_term(text)


def _inside(query: Query, text: str, key: str, value: str) -> Term:
    return _choice(query, text, key, _job_id(value))


def _choice(query: Query, text: str, key: str, value: str) -> Term:
    earlier = query.choices.setdefault(key, value.lower())
    if earlier != value.lower():
        raise ValueError(f"the path already says {key}={earlier}")
    return parse_term(text)


def _app(query: Query, text: str, key: str, value: str) -> Term:
    return _choice(query, text, key, app_name(value))


def app_name(text: str) -> str:
    if not _APP.fullmatch(text):
        raise ValueError("an application's name is up to 64 letters, digits, '_', '.', '+' and '-'")
    return text.lower()


def _job_id(text: str) -> str:
    if not is_job_id(text):
        raise ValueError(f"{text!r} is not a job id, which looks like root.12")
    return text.lower()


_REQUESTS = {
    "num": _num,
    "time": _time,
    "after": _after,
    "in": _inside,
    "queue": _choice,
    "app": _app,
    "policy": _choice,
}

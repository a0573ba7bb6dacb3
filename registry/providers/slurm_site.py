"""What a Slurm site has, and which of its nodes suit a job's terms."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from uemfs.model.query import Query
from uemfs.model.tags import comparable
from uemfs.model.terms import Not, OneOf, Pattern, Term, WordTerm

SINFO_FORMAT = "%P|%l|%N|%c|%m|%G|%f"

_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)*?:(\d+)(?=$|[,(])")
_TIME = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", re.ASCII)
_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_.+-]*")
_SET_HERE = ("features", "host", "partition", "provider", "name", "kind", "state")


class SlurmHost(NamedTuple):
    name: str
    partition: str
    is_default: bool  # its partition
    time_s: float  # the longest that a job may run there
    sizes: dict[str, int]
    features: tuple[str, ...]


def parse_hosts(listing: str) -> list[SlurmHost]:
    """From `sinfo --Node` in SINFO_FORMAT. Other lines are passed over."""
    hosts = []
    for fields in (line.strip().split("|", 6) for line in listing.splitlines()):
        if len(fields) == 7:
            partition, limit, name, cpus, mem, gres, features = fields
            sizes = {"cpus": _number(cpus), "mem": _number(mem) << 20, "gpus": count_gpus(gres)}
            listed = () if features == "(null)" else tuple(filter(None, features.split(",")))
            place = partition.removesuffix("*"), partition.endswith("*"), parse_time(limit)
            hosts.append(SlurmHost(name, *place, sizes, listed))
    return hosts


def count_gpus(gres: str) -> int:
    return sum(map(int, _GPUS.findall(gres)))


def parse_time(text: str) -> float:
    """`[[DAYS-]HOURS:]MINUTES:SECONDS`. Slurm's words, such as UNLIMITED, are infinite."""
    if not (match := _TIME.fullmatch(text)):
        return math.inf
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def meanings(query: Query, features: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The tag that the terms take each feature for: `mos` or `os_mos` is os=mos in `os=mos`."""
    found = {}
    for term in query.filters:
        test = term.term if isinstance(term, Not) else term
        for feature in features if test.key not in _SET_HERE else ():
            if (value := _value_in(feature, test)) is not None:
                found[feature] = test.key, value
        if test.key == "features":
            named = (it for it in features if test.holds({"features": it}))
            found |= {feature: ("features", feature) for feature in named}
    return found


def tags_for(tags: Iterable[tuple[str, str]]) -> dict[str, str]:
    lists: dict[str, list[str]] = {}
    for key, value in tags:
        lists.setdefault(key, []).append(value)
    return {key: ",".join(values) for key, values in lists.items()}


def _value_in(feature: str, test: Term) -> str | None:
    if isinstance(test, WordTerm):
        return "" if feature.lower() == test.key and _PLAIN.fullmatch(test.key) else None
    rest = re.sub(rf"(?i)^{re.escape(test.key)}[=:_-]?", "", feature)
    if rest and rest != feature:
        return rest if test.holds({test.key: rest}) else None
    # A bare number could be anything's.
    is_word = isinstance(comparable(test.key, feature), str) and isinstance(test, OneOf | Pattern)
    return feature if is_word and test.holds({test.key: feature}) else None


def _number(text: str) -> int:
    digits = re.match(r"\d*", text, re.ASCII)
    return int(digits[0] or 0) if digits else 0

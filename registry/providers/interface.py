"""What a provider is asked, and what it answers.

A provider is a subclass of `Provider`, named by an entry point of the group `uemfs.providers`.
It only fetches and returns machines. The registry decides when, keeps the limits and the
records, and issues the certificates.
"""

import math
import os
import time
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

import msgspec

from uemfs.model.query import Query
from uemfs.model.record import Facts, ServerRecord
from uemfs.model.resources import Amounts
from uemfs.model.units import format_number, format_size
from uemfs.registry.matching import could_hold
from uemfs.registry.providers.options import DEFAULT_NODES, BadOption, Options, Settings

__all__ = [
    "Allocation",
    "BadOption",
    "Declined",
    "Granted",
    "Need",
    "Offer",
    "Options",
    "Oversized",
    "Progress",
    "Provider",
    "Settings",
]

MARGIN_S = 60.0  # of an allocation's time, for its daemons to start and to leave

_X86 = ("x86_64", "i386", "i486", "i586", "i686")


class Declined(Exception):
    """Why the provider cannot help, as a clause that a user will read."""


class Oversized(OSError):
    """From `start`: the offer cannot be had, and the next will be smaller. No backoff follows."""


class Need(NamedTuple):
    """Jobs that are alike, and for which there is no room."""

    query: Query  # `filters`, `amounts` and `whole` are for each node
    time_s: float  # the limit of each job; infinite if there is none
    nodes: int  # that the first job lacks
    jobs: int
    taken: Set[str]  # hosts that are in use, have just failed, or did not suit such jobs


class Offer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One allocation that the provider would make. It is stored."""

    amounts: Amounts  # the least that each node will have
    nodes: int = 1  # if they are fewer than are needed, the provider is asked again
    time_s: float | None = None
    tags: dict[str, str] = {}  # which its nodes are given
    host: str = ""  # of a single node, if that is known; the node is named after it
    options: tuple[str, ...] = ()  # for the provider's own use
    details: dict[str, Any] = {}  # likewise; whatever JSON can hold


class Allocation(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # like slurm-3
    label: str  # like its name, and unlike any other registry's
    nodes: tuple[str, ...]
    offer: Offer
    handle: str = ""  # what `start` returned, unless that failed or the registry died first


class Progress(NamedTuple):
    """`missing` counts as ended once none of its nodes answers. For `oversized` see `Oversized`."""

    stage: Literal["waiting", "running", "ended", "missing", "oversized"]
    words: str = ""  # for `why`


class Granted(NamedTuple):
    """What a daemon finds that it has been given."""

    rank: int = 0  # which of the allocation's nodes it is
    sizes: Mapping[str, int] = {}  # in place of those that it would probe
    tags: Mapping[str, str] = {}
    time_s: float | None = None  # until it must begin to leave, if not the offer's
    on_sigterm: str = "its daemon was told to stop"


class Provider:
    """`offer` must answer at once. The other methods run in threads, and raise OSError."""

    hosts: Sequence[str] = ()  # if it has a fixed list of them
    is_personal = True  # its daemons run as the registry's user, and so serve no other

    def __init__(self, settings: Settings, options: Options) -> None:
        """Take the provider's own keys, and do nothing else: `--check` comes this far."""
        self.settings = settings
        self.most_nodes = settings.nodes or DEFAULT_NODES

    def survey(self) -> None:
        """Learn what `offer` needs to know. This is repeated now and then while jobs wait."""

    def offer(self, need: Need) -> Offer:
        """Raises Declined. The registry itself checks that the offer would suit the jobs."""
        settings = self.settings
        time_s = settings.time_s if settings.time_s < math.inf else None
        return Offer(need.query.amounts | settings.sizes, 1, time_s, settings.tags)

    def start(self, allocation: Allocation, papers: bytes) -> str:
        """Have `uem node --provided` run on each node, with `papers` as its standard input.

        That is the join bundle, which holds secret keys. The result is the allocation's `handle`.
        """
        raise NotImplementedError

    def follow(self, allocations: Sequence[Allocation]) -> Mapping[str, Progress]:
        """By name. One that is left out counts as running, for as long as its nodes answer."""
        return {}

    def stop(self, allocation: Allocation) -> None:
        """Give it back. It may be gone already, or never have started."""
        raise NotImplementedError

    @staticmethod
    def granted() -> Granted:
        """Runs on each node, before its daemon starts."""
        return Granted()


def expected(
    settings: Settings, offer: Offer, name: str, users: tuple[str, ...] = ()
) -> ServerRecord:
    """The node that the offer promises. Its system is taken to be like this one."""
    machine = os.uname().machine
    info = {"kind": "node", "name": name, "state": "up", "os": "linux", "arch": machine}
    info |= {"provider": settings.name} | ({"x86": ""} if machine in _X86 else {})
    info |= ({"host": offer.host} if offer.host else {}) | offer.tags
    if settings.counters:
        info["counters"] = ",".join(settings.counters)
    for counter, amount in (offer.amounts | settings.counters).items():
        info[counter] = info[f"{counter}_free"] = str(amount)
    ends = time.monotonic() + (offer.time_s or math.inf) - MARGIN_S
    return ServerRecord(name, info, facts=Facts(users=users, ends=ends))


def unmet(query: Query, node: ServerRecord) -> str:
    """The first term that the node would not satisfy even when idle; empty if there is none."""
    for term in query.filters:
        if not could_hold(term, node):
            return term.text
    for counter, amount in query.amounts.items():
        if amount > node.total(counter):
            return f"{counter}={format_size(amount) if counter == 'mem' else amount}"
    return ""


def spell_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{format_number(seconds)}s"
    parts, rest = [], round(seconds)
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60), ("s", 1):
        count, rest = divmod(rest, size)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts)

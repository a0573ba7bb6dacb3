"""The TOML file of `uem simulate --cluster`. A fault raises ValueError, naming the key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from uemfs.model import tags
from uemfs.model.names import server_name
from uemfs.model.query import Query, app_name, parse
from uemfs.model.units import parse_count, parse_duration, parse_size
from uemfs.policies.logs import Workload
from uemfs.policies.tables import checked, optional, read_toml, table_of, text
from uemfs.policies.traits import MEASURES, Traits, checked_trait

FORMAT = 1
MAX_NODES = 10_000
MAX_JOBS = 1_000_000

_NODE_KEYS = ("count", "cpus", "mem", "gpus", "launcher", "noise", "tags")

Info = dict[str, str]


@dataclass(frozen=True)
class App:
    seconds: float | None = None
    measures: Traits = field(default_factory=Traits)  # what a run of it shows
    factors: Sequence[tuple[Query, float]] = ()

    def factor(self, info: Info) -> float:
        """Of its run time, on that node: the first whose terms hold."""
        return next((factor for query, factor in self.factors if _holds(query, info)), 1.0)


class Submission(NamedTuple):
    id: str
    at: float
    query: Query
    seconds: float  # where its factor is 1
    user: str = ""


@dataclass(frozen=True)
class Model:
    nodes: Sequence[Info]  # as they show when idle
    apps: Mapping[str, App]
    jobs: Sequence[Submission]

    def notes(self) -> list[str]:
        """What may be a slip of the pen."""
        return [
            f"no node satisfies {query}, so that factor of {name} counts for nothing"
            for name, app in self.apps.items()
            for query, _ in app.factors
            if not any(_holds(query, node) for node in self.nodes)
        ]


def read(path: Path, use_launchers: bool = True) -> Model:
    _, document = read_toml(path)
    try:
        return from_table(document, use_launchers)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def from_table(document: Mapping[str, Any], use_launchers: bool = True) -> Model:
    if (version := str(document.get("format", FORMAT))) != str(FORMAT):
        raise ValueError(f"format {version!r} is not the {FORMAT} known here; upgrade uemfs")
    table = table_of(document, "", ("format", "nodes", "apps", "jobs"))
    nodes: dict[str, Info] = {}
    for name, keys in table_of(table.get("nodes", {}), "nodes").items():
        for node in _nodes(name, keys, use_launchers):
            if nodes.setdefault(node["name"], node) is not node:
                raise ValueError(f"nodes.{name}: two nodes would be named {node['name']}")
    if not 0 < len(nodes) <= MAX_NODES:
        raise ValueError(f"it needs 1 to {MAX_NODES} nodes, under lines such as [nodes.NAME]")
    apps = dict(map(_app, table_of(table.get("apps", {}), "apps").items()))
    return Model([nodes[name] for name in sorted(nodes)], apps, _jobs(table.get("jobs", []), apps))


def submissions(workload: Workload, model: Model) -> list[Submission]:
    """A log's jobs. One that has no terms takes as few nodes as hold its processors."""
    widest, jobs = max(int(node["cpus"]) for node in model.nodes), []
    for job in sorted(workload.records, key=lambda record: record.submitted):
        num = job.nodes or ceil(job.size / widest)
        limit = f"/time={job.limit:f}s" if job.limit else ""
        query = _query(job.terms or f"num={num}/cpus={ceil(job.size / num)}{limit}")
        jobs.append(Submission(job.id, job.submitted, query, job.run, job.user))
    return jobs


def _nodes(name: str, keys: object, use_launchers: bool) -> list[Info]:
    where = f"nodes.{name}"
    table = table_of(keys, where, _NODE_KEYS)
    given = table_of(table.get("tags", {}), f"{where}.tags")
    info = {"kind": "node", "state": "up", "os": "linux", "launcher": "none", "load": "0"}
    info |= checked(where, "tags", tags.from_config, given)
    info["noise"] = str(optional(table, where, "noise", _share, 0.0))
    cpus = optional(table, where, "cpus", _positive, 1)
    launcher = optional(table, where, "launcher", text, "none")
    if launcher != "none" and "lwkcpus" in info:
        partition = checked(f"{where}.tags", "lwkcpus", _positive, info["lwkcpus"])
        if partition >= cpus:
            raise ValueError(f"{where}.cpus counts Linux's too, so it must exceed lwkcpus")
        cpus = partition if use_launchers else cpus - partition
        info |= {"os_partition": "lwkcpus"} if use_launchers else {}
    info["launcher"] = launcher if use_launchers else "none"
    mem = optional(table, where, "mem", lambda value: parse_size(str(value)), 1 << 50)
    gpus = optional(table, where, "gpus", lambda value: parse_count(str(value)), 0)
    for counter, total in ("cpus", cpus), ("mem", mem), ("gpus", gpus):
        info[counter] = info[f"{counter}_free"] = str(total)
    count = optional(table, where, "count", lambda value: parse_count(str(value)), None)
    numbers = [""] if count is None else range(1, min(count, MAX_NODES + 1) + 1)
    name = checked("nodes", name, server_name, name)
    return [info | {"name": f"{name}{number}"} for number in numbers]


def _app(entry: tuple[str, object]) -> tuple[str, App]:
    name = checked("apps", repr(entry[0]), app_name, entry[0])
    where = f"apps.{name}"
    table = table_of(entry[1], where, ("time", "factors", *MEASURES))
    measures: dict[str, Any] = {
        key: checked(where, key, lambda value: checked_trait(key, value), table[key])  # noqa: B023
        for key in table.keys() & MEASURES
    }
    within = f"{where}.factors"
    factors = [
        (checked(within, repr(terms), _query, terms), checked(within, repr(terms), _factor, value))
        for terms, value in table_of(table.get("factors", {}), within).items()
    ]
    return name, App(optional(table, where, "time", _duration, None), Traits(**measures), factors)


def _jobs(tables: object, apps: Mapping[str, App]) -> list[Submission]:
    if not isinstance(tables, list):
        raise ValueError("jobs must be a list of tables, each begun by [[jobs]]")
    jobs: list[tuple[float, Query, float]] = []
    for number, keys in enumerate(tables, 1):
        where = f"jobs[{number}]"
        table = table_of(keys, where, ("terms", "time", "at", "count", "every"))
        query = optional(table, where, "terms", _query, parse(()))
        if query.app and query.app not in apps:
            raise ValueError(f"{where}.terms: there is no table [apps.{query.app}]")
        seconds = optional(table, where, "time", _duration, apps.get(query.app, App()).seconds)
        if not seconds:
            raise ValueError(f'{where} needs a time, such as "10m", or an app= that has one')
        at, every = (optional(table, where, key, _duration, 0.0) for key in ("at", "every"))
        count = optional(table, where, "count", _positive, 1)
        if len(jobs) + count > MAX_JOBS:
            raise ValueError(f"{where}.count: there may be {MAX_JOBS:,} jobs in all")
        jobs += [(at + each * every, query, seconds) for each in range(count)]
    jobs.sort(key=lambda job: job[0])
    return [Submission(str(number), *job) for number, job in enumerate(jobs, 1)]


def _holds(query: Query, info: Info) -> bool:
    return all(term.holds(info) for term in query.searches)


def _query(path: object) -> Query:
    try:
        return parse(tuple(filter(None, map(str.strip, text(path).split("/")))))
    except OSError as error:
        raise ValueError(error.strerror) from None


def _positive(value: object) -> int:
    return parse_count(str(value), 1)


def _duration(value: object) -> float:
    return parse_duration(str(value))


def _share(value: object) -> float:
    return checked_trait("kernel_share", value)


def _factor(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-6 <= value <= 1e6:
        raise ValueError(f"{value!r} must be a number above 0, such as 1.1, without quotes")
    return value

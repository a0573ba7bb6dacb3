"""The TOML file of `uem simulate --cluster`. A fault raises ValueError, naming the line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from uemfs.config import file, values
from uemfs.config.table import BadSetting, Table, within
from uemfs.model import tags
from uemfs.model.names import server_name
from uemfs.model.query import Query, parse
from uemfs.model.term_table import app_name
from uemfs.policies.logs import Workload
from uemfs.policies.traits import MEASURES, Traits

FORMAT = 1
MAX_NODES = 10_000
MAX_JOBS = 1_000_000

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
        """Warnings about likely typing errors."""
        return [
            f"no node satisfies {query}, so that factor of {name} counts for nothing"
            for name, app in self.apps.items()
            for query, _ in app.factors
            if not any(_holds(query, node) for node in self.nodes)
        ]


def read(path: Path, use_launchers: bool = True) -> Model:
    with file.read(path).checking() as contents:
        return from_table(contents, use_launchers)


def from_table(contents: Mapping[str, Any], use_launchers: bool = True) -> Model:
    table = Table(contents)
    table.take("format", partial(values.format_version, newest=FORMAT), FORMAT)
    kinds = table.entries("nodes", partial(_nodes, use_launchers))
    apps = table.entries("apps", _app)
    jobs = table.take("jobs", partial(_jobs, apps), ())
    table.refuse_the_rest()
    nodes: dict[str, Info] = {}
    for name, alike in kinds.items():
        for node in alike:
            if nodes.setdefault(node["name"], node) is not node:
                with within("nodes"):
                    raise BadSetting(name, f"two nodes would be named {node['name']}")
    if not 0 < len(nodes) <= MAX_NODES:
        raise BadSetting("", f"it needs 1 to {MAX_NODES} nodes, under lines such as [nodes.NAME]")
    return Model([nodes[name] for name in sorted(nodes)], apps, jobs)


def submissions(workload: Workload, model: Model) -> list[Submission]:
    """A log's jobs. One that has no terms takes as few nodes as hold its processors."""
    widest, jobs = max(int(node["cpus"]) for node in model.nodes), []
    for job in sorted(workload.records, key=lambda record: record.submitted):
        num = job.nodes or ceil(job.size / widest)
        limit = f"/time={job.limit:f}s" if job.limit else ""
        query = _query(job.terms or f"num={num}/cpus={ceil(job.size / num)}{limit}")
        jobs.append(Submission(job.id, job.submitted, query, job.run, job.user))
    return jobs


def _nodes(use_launchers: bool, name: str, keys: object) -> list[Info]:
    table = Table(keys)
    info = {"kind": "node", "state": "up", "os": "linux", "launcher": "none", "load": "0"}
    for tag in table.entries("tags", lambda key, value: tags.from_config({key: value})).values():
        info |= tag
    info["noise"] = str(table.take("noise", MEASURES["kernel_share"], 0.0))
    cpus, launcher = table.count("cpus", 1, least=1), table.text("launcher", "none")
    mem, gpus = table.take("mem", values.memory, 1 << 50), table.count("gpus", 0)
    count = table.take("count", values.count, None)
    table.refuse_the_rest()
    if launcher != "none" and "lwkcpus" in info:
        with within("tags", "lwkcpus"):
            partition = values.count(info["lwkcpus"], 1)
        if partition >= cpus:
            raise BadSetting("cpus", "it counts Linux's too, so it must exceed lwkcpus")
        cpus = partition if use_launchers else cpus - partition
        info |= {"os_partition": "lwkcpus"} if use_launchers else {}
    info["launcher"] = launcher if use_launchers else "none"
    for counter, total in ("cpus", cpus), ("mem", mem), ("gpus", gpus):
        info[counter] = info[f"{counter}_free"] = str(total)
    numbers = [""] if count is None else range(1, min(count, MAX_NODES + 1) + 1)
    return [info | {"name": f"{server_name(name)}{number}"} for number in numbers]


def _app(name: str, keys: object) -> App:
    app_name(name)
    table = Table(keys)
    measures: dict[str, Any] = {
        key: table.take(key, read, getattr(Traits, key)) for key, read in MEASURES.items()
    }
    factors = table.entries("factors", _factor)
    app = App(table.take("time", values.duration, None), Traits(**measures), [*factors.values()])
    table.refuse_the_rest()
    return app


def _jobs(apps: Mapping[str, App], tables: object) -> list[Submission]:
    if not isinstance(tables, list):
        raise ValueError("it must be a list of tables, each begun by [[jobs]]")
    jobs: list[tuple[float, Query, float]] = []
    for number, keys in enumerate(tables, 1):
        with within(number):
            jobs += _job_series(apps, Table(keys), MAX_JOBS - len(jobs))
    jobs.sort(key=lambda job: job[0])
    return [Submission(str(number), *job) for number, job in enumerate(jobs, 1)]


def _job_series(
    apps: Mapping[str, App], table: Table, most: int
) -> list[tuple[float, Query, float]]:
    query = table.take("terms", _query, parse(()))
    seconds = table.take("time", values.duration, apps.get(query.app, App()).seconds)
    at, every = table.duration("at", 0.0), table.duration("every", 0.0)
    count = table.count("count", 1, least=1)
    table.refuse_the_rest()
    if query.app and query.app not in apps:
        raise BadSetting("terms", f"there is no table [apps.{query.app}]")
    if not seconds:
        raise ValueError('it needs a time, such as "10m", or an app= that has one')
    if count > most:
        raise BadSetting("count", f"there may be {MAX_JOBS:,} jobs in all")
    return [(at + each * every, query, seconds) for each in range(count)]


def _holds(query: Query, info: Info) -> bool:
    return all(term.holds(info) for term in query.searches)


def _query(path: object) -> Query:
    try:
        return parse(tuple(filter(None, map(str.strip, values.spelling(path, "terms").split("/")))))
    except OSError as error:
        raise ValueError(error.strerror) from None


def _factor(terms: str, value: object) -> tuple[Query, float]:
    return _query(terms), values.number(value, 1e-6, 1e6)

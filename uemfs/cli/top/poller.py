"""Looking at a cluster: all nodes, the ids of all jobs, and the `info` of those on the screen."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NoReturn

from uemfs.cli.ps_nodes import Info, natural
from uemfs.cli.top.job_ids import STATES, Group, JobIds, RateLimitedQuery
from uemfs.client.cluster import Cluster
from uemfs.client.search import partly
from uemfs.model.names import home_of

NODES_BACKOFF_FACTOR = 30
EVENTS_PAUSE_S = 0.5  # so that a busy cluster's events come in batches
RETRY_S = 2.0
AWAY_S = 20.0


@dataclass(frozen=True)
class ClusterState:
    nodes: dict[str, Info] = field(default_factory=dict)
    ids: dict[Group, list[str]] = field(default_factory=dict)  # each once it is known
    jobs: dict[str, Info] = field(default_factory=dict)

    @property
    def started(self) -> list[str]:
        """Those that run, then those that have ended, the latest first."""
        return self.ids.get("running", []) + self.ids.get("ended", [])[::-1]

    @property
    def waiting(self) -> list[str]:
        return self.ids.get("waiting", [])


class ClusterPoller:
    def __init__(self, cluster: Cluster, terms: str) -> None:
        self.job_ids = JobIds(cluster, terms)
        self.snapshot = ClusterState()
        self._cluster = cluster
        self._nodes = RateLimitedQuery(self._list_nodes, NODES_BACKOFF_FACTOR)
        self._away_until: dict[str, float] = {}
        self._missing_nodes: OSError | None = None

    @property
    def missing(self) -> OSError | None:
        """What the snapshot lacks."""
        return self.job_ids.missing or self._missing_nodes

    def follow_events(self) -> NoReturn:
        while True:
            with suppress(OSError):  # the next poll says what is wrong
                unfinished = b""
                for chunk in self._cluster.stream("events"):
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    self.job_ids.add_events(lines)
                    time.sleep(EVENTS_PAUSE_S)
            time.sleep(RETRY_S)
            self.job_ids.invalidate()

    def poll(self) -> Iterator[ClusterState]:
        """Bring nodes and ids up to date. The first time there is a snapshot after each step."""
        if (nodes := self._nodes.answer()) is not None:
            nodes.sort(key=lambda node: natural(node["name"]))
            self.snapshot = replace(self.snapshot, nodes={node["name"]: node for node in nodes})
        job_ids = self.job_ids
        for group in STATES:
            if group not in job_ids.groups:
                yield self._with_ids(job_ids)
            job_ids.relist(group)
        job_ids.apply_events()
        yield self._with_ids(job_ids)

    def read_jobs(self, ids: Iterable[str], afresh: bool) -> ClusterState:
        """Read those jobs' `info`; unless `afresh`, only what is not known already."""
        known, jobs, job_ids = self.snapshot.jobs, {}, self.job_ids
        for job in ids:
            if job in known and (not afresh or known[job].get("exit")):
                jobs[job] = known[job]
            elif info := self._info(job, job_ids):
                jobs[job] = info
        self.snapshot = replace(self.snapshot, jobs=jobs)
        return self._with_ids(job_ids)

    def _list_nodes(self) -> list[Info]:
        nodes, self._missing_nodes = partly(self._cluster.nodes)
        return nodes

    def _info(self, job: str, job_ids: JobIds) -> Info | None:
        home = home_of(job)
        if time.monotonic() >= self._away_until.get(home, 0):
            try:
                info = self._cluster.job(job).info()
            except FileNotFoundError:
                job_ids.drop(job)
                return None
            except OSError:  # each of its jobs would take seconds to say the same
                self._away_until[home] = time.monotonic() + AWAY_S
            else:
                job_ids.place(job, info["state"])
                return info
        return {"id": job, "state": "unknown", "reason": f"{home} does not answer"}

    def _with_ids(self, job_ids: JobIds) -> ClusterState:
        ids = {group: list(jobs) for group, jobs in job_ids.groups.items()}
        self.snapshot = replace(self.snapshot, ids=ids)
        return self.snapshot

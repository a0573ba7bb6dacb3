"""Samples the running members and tells whoever listens, within a budget of CPU time."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from uemfs.node.activity.census import Census
from uemfs.node.activity.gauge import Gauge
from uemfs.node.activity.samples import Assignment, Sample
from uemfs.node.files import Files, Record
from uemfs.node.grant import Grant
from uemfs.node.members import Members

_LEAST_USE_CPUS = 0.25  # members that sleep are still looked at
_MOST_CREDIT_S = 0.01  # so that one costly round, as the first is, does not hold up the next

log = logging.getLogger(__name__)

_Member = tuple[Grant, int]


class Pace(NamedTuple):
    shortest_s: float = 1.0  # of the pauses between rounds
    longest_s: float = 20.0
    youngest_s: float = 0.5  # a member is left alone until it is so old
    budget: float = 0.003  # of the CPU time that the members use, for looking and for listening


class Sampler:
    def __init__(self, members: Members, directory: Path) -> None:
        # One call for each round, and one with no samples when the last member has gone.
        self.on_samples: list[Callable[[list[Sample]], None]] = []
        self.on_assignment: list[Callable[[Assignment], None]] = []
        self._members, self._directory = members, directory
        self._grants: Mapping[str, Grant] = members.ledger.grants
        self._pace = Pace()
        self._credit_s, self._credited_at = _MOST_CREDIT_S, time.monotonic()
        self._census = Census()
        self._gauges: dict[_Member, Gauge] = {}
        self._records: dict[_Member, Record] = {}

    def of_some(self, grants: Mapping[str, Grant], pace: Pace) -> "Sampler":
        """Another sampler, for whichever grants that mapping has at the time."""
        other = Sampler(self._members, self._directory)
        other._grants, other._pace = grants, pace
        return other

    async def run(self) -> None:
        while True:
            await self._members.changes.until(self._running)
            await self.watch()

    async def watch(self) -> None:
        """Until no member runs."""
        pause_s = self._pace.shortest_s
        while self._gauges or self._running():
            await asyncio.sleep(pause_s)
            pause_s = await self._round()

    def assign(self, grant: Grant, rank: int, cpus: tuple[int, ...]) -> None:
        grant.pinned[rank] = cpus
        for listener in self.on_assignment:
            listener(Assignment(grant, rank, time.monotonic(), cpus))

    def record(self, grant: Grant, rank: int) -> Record:
        """A damaged one has no mark, and its member is not found."""
        try:
            known = self._records.get((grant, rank))
            return known or Files(str(self._directory), grant.key(rank)).load()
        except OSError:
            return Record()

    def _running(self) -> bool:
        return any(it.started and not it.is_spent for it in self._grants.values())

    async def _round(self) -> float:
        """Returns the pause before the next."""
        pace, before = self._pace, self._gauges
        born_by = time.monotonic() - pace.youngest_s
        self._gauges = {
            (grant, rank): before.get((grant, rank)) or Gauge(grant, rank)
            for grant in self._grants.values()
            if (grant.started_at or 0) <= born_by
            for rank, process in grant.processes.items()
            if not process.outcome
        }
        if not self._gauges:
            self._records = {}
            if before:
                self._tell([])
            return pace.shortest_s
        samples, cost_s = await asyncio.to_thread(self._look)
        began = time.thread_time()
        self._tell([it for it in samples if not it.grant.processes[it.rank].outcome])
        cost_s += time.thread_time() - began
        return self._pay(cost_s, sum(it.used_s / it.span_s for it in samples))

    def _pay(self, cost_s: float, cpus_used: float) -> float:
        """Returns the pause after which nothing is owed."""
        pace, now = self._pace, time.monotonic()
        income = pace.budget * max(cpus_used, _LEAST_USE_CPUS)
        saved_s = min(self._credit_s + income * (now - self._credited_at), _MOST_CREDIT_S)
        self._credit_s, self._credited_at = max(saved_s - cost_s, -income * pace.longest_s), now
        return max(-self._credit_s / income, pace.shortest_s)

    def _tell(self, samples: list[Sample]) -> None:
        for listener in self.on_samples:
            try:
                listener(samples)
            except Exception:
                log.exception("a listener to the samples failed")

    def _look(self) -> tuple[list[Sample], float]:
        began = time.thread_time()
        self._records = {it: self.record(*it) for it in self._gauges}
        gauges = {self._records[member].mark: gauge for member, gauge in self._gauges.items()}
        families = self._census.take(gauges.keys() - {0})
        samples = (gauges[mark].read(it, time.monotonic()) for mark, it in families.items())
        return list(filter(None, samples)), time.thread_time() - began

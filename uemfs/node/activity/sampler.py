"""Samples the running members and tells whoever listens, within a budget of CPU time."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from uemfs.node.activity.census import Census
from uemfs.node.activity.gauge import Gauge
from uemfs.node.activity.samples import Assignment, Sample
from uemfs.node.files import Files, Record
from uemfs.node.grant import Grant
from uemfs.node.members import Members

INTERVAL_S = (1.0, 20.0)  # the shortest and the longest
YOUNGEST_S = 0.5  # a member is left alone until it is so old
BUDGET = 0.003  # of the CPU time that the members use, for looking and for the listeners' work
_LEAST_USE_CPUS = 0.25  # members that sleep are still looked at

log = logging.getLogger(__name__)

_Member = tuple[Grant, int]


class Sampler:
    def __init__(self, members: Members, directory: Path) -> None:
        self.on_samples: list[Callable[[list[Sample]], None]] = []  # one call for each round
        self.on_assignment: list[Callable[[Assignment], None]] = []
        self._members, self._directory = members, str(directory)
        self._census = Census()
        self._gauges: dict[_Member, Gauge] = {}
        self._records: dict[_Member, Record] = {}

    async def run(self) -> None:
        while True:
            await self._members.changes.until(self._running)
            pause_s = INTERVAL_S[0]
            while self._running():
                await asyncio.sleep(pause_s)
                pause_s = await self._round()
            self._gauges, self._records = {}, {}

    def assign(self, grant: Grant, rank: int, cpus: tuple[int, ...]) -> None:
        grant.pinned[rank] = cpus
        for listener in self.on_assignment:
            listener(Assignment(grant, rank, time.monotonic(), cpus))

    def _running(self) -> bool:
        return any(it.started and not it.is_spent for it in self._members.ledger.grants.values())

    async def _round(self) -> float:
        """Returns the pause that pays for it."""
        born_by = time.monotonic() - YOUNGEST_S
        self._gauges = {
            (grant, rank): self._gauges.get((grant, rank)) or Gauge(grant, rank)
            for grant in self._members.ledger.grants.values()
            if (grant.started_at or 0) <= born_by
            for rank, process in grant.processes.items()
            if not process.outcome
        }
        if not self._gauges:
            return INTERVAL_S[0]
        samples, cost_s = await asyncio.to_thread(self._look)
        began = time.thread_time()
        samples = [it for it in samples if not it.grant.processes[it.rank].outcome]
        for listener in self.on_samples:
            try:
                listener(samples)
            except Exception:
                log.exception("a listener to the samples failed")
        cost_s += time.thread_time() - began
        in_use = max(sum(it.used_s / it.span_s for it in samples), _LEAST_USE_CPUS)
        return min(max(cost_s / BUDGET / in_use, INTERVAL_S[0]), INTERVAL_S[1])

    def _look(self) -> tuple[list[Sample], float]:
        began = time.thread_time()
        self._records = {it: self._records.get(it) or self._load(*it) for it in self._gauges}
        gauges = {self._records[member].mark: gauge for member, gauge in self._gauges.items()}
        families = self._census.take(gauges.keys() - {0})
        samples = (gauges[mark].read(it, time.monotonic()) for mark, it in families.items())
        return list(filter(None, samples)), time.thread_time() - began

    def _load(self, grant: Grant, rank: int) -> Record:
        try:
            return Files(self._directory, grant.key(rank)).load()
        except OSError:
            return Record()

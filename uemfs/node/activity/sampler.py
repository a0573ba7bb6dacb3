"""Sampling the running members for the listeners, within a budget of CPU time."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from uemfs.node.activity.gauge import Gauge, Sample
from uemfs.node.activity.owners import ProcessOwners
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants

_LEAST_USE_CPUS = 0.25  # members that sleep are still looked at
_MOST_CREDIT_S = 0.01  # so that one costly round, as the first is, does not hold up the next

log = logging.getLogger(__name__)

_Member = tuple[Grant, int]


class Pace(NamedTuple):
    shortest_s: float = 1.0  # of the pauses between rounds
    longest_s: float = 20.0
    youngest_s: float = 0.5  # a member is not sampled before this age
    budget: float = 0.003  # of the CPU time that the members use, for sampling and listeners


class Sampler:
    def __init__(self, grants: Grants, watched: Mapping[str, Grant], pace: Pace) -> None:
        """It samples whichever grants `watched` has at the time."""
        # One call for each round. One that comes early, for a start or an end, has only newcomers.
        self.on_samples: list[Callable[[list[Sample]], None]] = []
        self._grants, self._watched, self._pace = grants, watched, pace
        self._credit_s, self._credited_at = _MOST_CREDIT_S, time.monotonic()
        self._due = self._cpus_used = 0.0  # the next round of all members; their use at the last
        self._owners = ProcessOwners()
        self._gauges: dict[_Member, Gauge] = {}

    async def run(self) -> None:
        while True:
            await self._grants.changes.until(self._running)
            await self.watch()

    async def watch(self) -> None:
        """Until no member runs."""
        while self._gauges or self._running():
            if await self._grants.changes.until(self._has_changed, self._due - time.monotonic()):
                await asyncio.sleep(self._pace.youngest_s)
            await self._round()

    def _running(self) -> set[_Member]:
        grants = self._watched.values()
        return {(it, rank) for it in grants for rank in it.processes if it.runs(rank)}

    def _has_changed(self) -> bool:
        return self._running() != self._gauges.keys()

    async def _round(self) -> None:
        pace, before, now = self._pace, self._gauges, time.monotonic()
        old_enough = (
            it for it in self._running() if (it[0].started_at or 0) <= now - pace.youngest_s
        )
        self._gauges = {it: before.get(it) or Gauge(*it) for it in old_enough}
        is_early = now + pace.shortest_s < self._due
        chosen = {it for it in self._gauges if not (is_early and it in before)}
        if not chosen:
            if before:
                self._notify([])
            return
        samples, cost_s = await asyncio.to_thread(self._sample, chosen)
        began = time.thread_time()
        self._notify([it for it in samples if it.grant.runs(it.rank)])
        cost_s += time.thread_time() - began
        used = sum(it.used_s / it.span_s for it in samples)
        self._cpus_used = self._cpus_used + used if is_early else used
        due = time.monotonic() + self._pay(cost_s)
        self._due = min(due, self._due) if is_early else due

    def _pay(self, cost_s: float) -> float:
        """Charge a round to the budget. Returns the pause that brings it back into balance."""
        pace, now = self._pace, time.monotonic()
        income = pace.budget * max(self._cpus_used, _LEAST_USE_CPUS)
        saved_s = min(self._credit_s + income * (now - self._credited_at), _MOST_CREDIT_S)
        self._credit_s, self._credited_at = max(saved_s - cost_s, -income * pace.longest_s), now
        return max(-self._credit_s / income, pace.shortest_s)

    def _notify(self, samples: list[Sample]) -> None:
        for listener in self.on_samples:
            try:
                listener(samples)
            except Exception:
                log.exception("a listener to the samples failed")

    def _sample(self, chosen: set[_Member]) -> tuple[list[Sample], float]:
        began = time.thread_time()
        members = {grant.processes[rank].record.mark: (grant, rank) for grant, rank in self._gauges}
        trees = self._owners.take(members.keys() - {0})  # a damaged record has no mark
        samples = (
            self._gauges[members[mark]].read(tree, time.monotonic())
            for mark, tree in trees.items()
            if members[mark] in chosen
        )
        return list(filter(None, samples)), time.thread_time() - began

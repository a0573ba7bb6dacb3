"""The simulator's machine: a count of equal processors."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from math import inf

from uemfs.policies.machine import SOME_DAY, Machine
from uemfs.policies.waiting import Job, Waiting


class Processors(Machine):
    def __init__(self, waiting: Waiting, count: int, per_node: float = 1) -> None:
        super().__init__(waiting)
        self.now = 0.0
        self.free = count  # below 0 while jobs overrun into the processors kept from them
        self._node_hour = per_node * 3600
        self._ends: list[tuple[float, int]] = []  # (latest end, size) of all that runs, sorted
        # Room only shrinks where a hold begins, so a job need only be tested there.
        self._spare: dict[float, int] = {}

    def begin(self, now: float) -> None:
        """Forget the last decision."""
        self.now = now
        self.started.clear()
        if self.holds:
            self.holds.clear()
            self._spare.clear()

    def take(self, size: int, until: float) -> None:
        self.free -= size
        insort(self._ends, (until, size))

    def give_back(self, size: int, until: float) -> None:
        self.free += size
        del self._ends[bisect_left(self._ends, (until, size))]

    def fits(self, job: Job) -> bool:
        if job.size > self.free:
            return False
        if not self.holds:
            return True
        end = self.now + job.limit
        for time, spare in self._spare.items():
            if end > time and job.size > spare:
                return False
        return job not in self.holds

    def fitting(self, jobs: Iterable[Job]) -> list[Job]:
        now, free = self.now, self.free
        found = [job for job in jobs if job.size <= free]
        if found and self.holds:
            for time, spare in self._spare.items():
                found = [job for job in found if job.size <= spare or now + job.limit <= time]
            found = [job for job in found if job not in self.holds]
        return found

    def earliest(self, job: Job, not_before: float = 0) -> float:
        if job.limit == inf and SOME_DAY in self._spare:
            return inf
        size, free, start = job.size, self.free, max(self.now, not_before)
        for time, change in self._changes():
            if time > start:
                if free < size:
                    start = time
                elif not self.holds or time >= start + job.limit:
                    break
            free += change
        return start

    def idle_node_hours(self, job: Job) -> float:
        # Without holds room only grows, so the walk can stop at the first fit.
        until, enough = (self.earliest(job), inf) if self.holds else (inf, job.size)
        free, since, idle = self.free, self.now, 0.0
        for time, change in self._changes() if self.holds else self._ends:
            if free >= enough or since >= until:
                break
            if free > 0:
                idle += free * (time - since)
            free += change
            since = time
        return idle / self._node_hour

    def _occupy(self, job: Job) -> None:
        end = self.now + job.limit
        self.take(job.size, end)
        for time in self._spare:
            if time < end:
                self._spare[time] -= job.size

    def _reserve(self, job: Job, not_before: float) -> float:
        start = self.earliest(job, not_before)
        if start == inf:
            self._spare[SOME_DAY] = 0
            return start
        if start not in self._spare:
            free = self.free
            for time, change in self._changes():
                if time > start:
                    break
                free += change
            self._spare[start] = free
        for time in self._spare:
            if start <= time < start + job.limit:
                self._spare[time] -= job.size
        return start

    def _changes(self) -> list[tuple[float, int]]:
        """Every (time, change in free processors) to come, in order of time."""
        if not self.holds:
            return self._ends
        changes = dict.fromkeys(self._spare.keys() - {SOME_DAY}, 0)
        for time, size in self._ends:
            changes[time] = changes.get(time, 0) + size
        for job, start in self.holds.items():
            if start < inf:
                changes[start] -= job.size
                changes[start + job.limit] = changes.get(start + job.limit, 0) + job.size
        return sorted(changes.items())

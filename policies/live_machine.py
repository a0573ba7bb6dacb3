"""The live machine: unequal nodes, on which each job can use only some."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import inf, nan
from typing import NamedTuple

from msgspec.structs import replace

from uemfs.model.record import ServerRecord
from uemfs.model.resources import Hold, Want
from uemfs.policies.machine import SOME_DAY, Machine
from uemfs.policies.timeline import Timeline
from uemfs.policies.waiting import Job, Waiting

Holds = dict[str, list[Hold]]  # by node

# A unit of effort is one check of a node. Scanning this many jobs, or names, costs as much.
_JOBS_PER_CHECK, _NAMES_PER_CHECK = 2, 32


class Demand(NamedTuple):
    """What the jobs of one kind want of each node, and the nodes that could give it when idle."""

    shape: str  # the same for kinds that differ only in their limits or queues
    want: Want
    nodes: Collection[str]  # at least as many as one job needs
    borrowed: Collection[str] = ()  # a peer's, which serve only if they have room now


class Addition(NamedTuple):
    """A job to start on CPUs that others leave idle, as by `Machine.add`."""

    job: str
    room: float
    level: float


Step = str | Addition | Holds  # a start is the job's id


class LiveMachine(Machine):
    def __init__(
        self,
        waiting: Waiting,
        now: float,
        records: Mapping[str, ServerRecord],
        demands: Mapping[str, Demand],  # by kind
        most_starts: float = inf,  # then nothing fits, and the caller decides again
    ) -> None:
        super().__init__(waiting)
        self.now, self.most_starts = now, most_starts
        self.effort, self.most_effort = 0, inf
        self.promised: Holds = {}
        self.steps: list[Step] = []
        self._records, self._demands = records, dict(demands)
        self._not_full = [
            name
            for name, record in records.items()
            if record.free("cpus") > 0 or any(grant.gives_way for grant in record.grants.values())
        ]
        self._timelines: dict[str, Timeline] = {}
        self._taken: dict[str, Counter[str]] = {}  # by the starts of this decision
        # Room only shrinks in a decision, so a node that had none is not asked again.
        self._room: dict[str, list[str]] = {}
        self._refused: dict[str, float] = {}  # by shape, the shortest limit that did not fit
        self._slots: dict[tuple[str, float], tuple[float, list[str]]] = {}  # until room shrinks

    def unused(self) -> "LiveMachine":
        """The machine as it was before the decision."""
        return LiveMachine(Waiting(), self.now, self._records, self._demands)

    @property
    def has_room(self) -> bool:
        return bool(self._not_full) and len(self.started) < self.most_starts

    def fits(self, job: Job) -> bool:
        shape = self._demands[job.kind].shape
        if job.limit >= self._refused.get(shape, nan) or job in self.holds:
            return False
        if len(self.started) >= self.most_starts:
            return False
        if len(self.room_for(job, job.nodes)) < job.nodes:
            self._refused[shape] = job.limit
            return False
        return True

    def fitting(self, jobs: Iterable[Job]) -> list[Job]:
        if not self.has_room:
            return []
        jobs = list(jobs)
        self.count_effort(len(jobs) // _JOBS_PER_CHECK)
        return super().fitting(jobs)

    def room_for(self, job: Job, enough: float = inf) -> list[str]:
        """The nodes on which it could start now."""
        demand = self._demands[job.kind]
        if job.kind not in self._room:
            self.count_effort(len(self._not_full) // _NAMES_PER_CHECK)
            self._room[job.kind] = [
                it for it in reversed(self._not_full) if it in demand.nodes or it in demand.borrowed
            ]
        untried = self._room[job.kind]
        found: list[str] = []
        while untried and len(found) < enough:
            name = untried.pop()
            if self._timeline(name).earliest(demand.want, self.now) == self.now:
                found.append(name)
        untried += reversed(found)
        return found

    def add(self, job: Job, room: float, level: float) -> bool:
        if not 0 < room <= 1:
            raise ValueError(f"room must be above 0 and at most 1, and {room!r} is not")
        addition = Addition(job.id, room, level)
        names = self.room_to_add(job, addition)
        if len(names) < job.nodes or job in self.holds or len(self.started) >= self.most_starts:
            return False
        self.waiting.remove(job)
        self.started.append(job)
        self.steps.append(addition)
        self.occupy(job, names[: job.nodes])
        return True

    def room_to_add(self, job: Job, addition: Addition) -> list[str]:
        """The nodes to which it could be added now, the idlest first."""
        demand = self._demands[job.kind]
        want = replace(demand.want, borrows=addition.room)
        spare = {}
        for name in demand.nodes if want.malleable else ():
            self.count_effort(1)
            record, taken = self._records[name], self._taken.get(name, Counter())
            total, asked = record.total("cpus"), taken["cpus"] + record.share(want)["cpus"]
            is_within_level = total - record.free("cpus") + asked <= addition.level * total
            is_open = is_within_level and name not in self.promised
            if is_open and not record.obstacle(want, self.now, taken):
                spare[name] = record.spare_cpus - taken["cpus"]
        return sorted(spare, key=lambda name: (-spare[name], name))

    def earliest(self, job: Job, not_before: float = 0) -> float:
        return self._slot(job, not_before)[0]

    def idle_node_hours(self, job: Job) -> float:
        until, names = self.earliest(job), self._demands[job.kind].nodes
        return sum(self._timeline(name).idle_seconds(until) for name in names) / 3600

    def occupy(self, job: Job, names: Iterable[str]) -> None:
        """Take room on these nodes from now on."""
        for name in names:
            share = self._records[name].share(self._demands[job.kind].want)
            self._timeline(name).take(share, self.now, self.now + job.limit)
            self._taken.setdefault(name, Counter()).update(share)
        self._slots.clear()

    def apply_holds(self, holds: Holds) -> None:
        for name, on_node in holds.items():
            for hold in on_node if name in self._records else ():
                self._timeline(name).take(hold.amounts, max(hold.start, self.now), hold.end)
                self.promised.setdefault(name, []).append(hold)
        self._slots.clear()

    def _occupy(self, job: Job) -> None:
        # The placement policy picks the real nodes. This guess leaves the most for the next job.
        def tightness(name: str) -> tuple[bool, bool, int]:
            is_borrowed = name in self._demands[job.kind].borrowed
            return is_borrowed, name not in self.promised, self._timeline(name).free_cpus

        self.steps.append(job.id)
        self.occupy(job, sorted(self.room_for(job), key=tightness)[: job.nodes])

    def _reserve(self, job: Job, not_before: float) -> float:
        start, names = self._slot(job, not_before)
        want, span = self._demands[job.kind].want, (min(start, SOME_DAY), start + job.limit)
        shares = {name: self._records[name].share(want) for name in names}
        holds = {name: [Hold(*span, job.id, job.user, it)] for name, it in shares.items()}
        self.steps.append(holds)
        self.apply_holds(holds)
        return start

    def _slot(self, job: Job, not_before: float) -> tuple[float, list[str]]:
        key = job.kind, max(self.now, not_before)
        if key not in self._slots:
            self._slots[key] = self._find_slot(self._demands[job.kind], job.nodes, key[1])
        return self._slots[key]

    def _find_slot(self, demand: Demand, count: int, start: float) -> tuple[float, list[str]]:
        want, timelines = demand.want, {it: self._timeline(it) for it in sorted(demand.nodes)}
        ready = soonest = {name: it.earliest(want, start) for name, it in timelines.items()}
        while start < (later := sorted(ready.values())[count - 1]) < inf:
            self.count_effort(len(timelines))
            start = later
            ready = {name: it.earliest(want, start) for name, it in timelines.items()}
        if later == inf:
            return inf, sorted(timelines, key=lambda name: timelines[name].shortfall(want))[:count]
        # Those that come free last, so that what is free now is left for others.
        names = [name for name, time in ready.items() if time == start]
        return start, sorted(names, key=soonest.__getitem__, reverse=True)[:count]

    def count_effort(self, checks: int) -> None:
        self.effort += checks
        if self.effort > self.most_effort:
            raise TimeoutError

    def _timeline(self, name: str) -> Timeline:
        self.count_effort(1)
        if name not in self._timelines:
            self._timelines[name] = Timeline(self._records[name], self.now)
        return self._timelines[name]

"""The line of ordinary jobs, which the discipline orders."""

import time
from dataclasses import replace
from datetime import datetime
from math import inf

import msgspec

from uemfs.model.record import Patch
from uemfs.model.units import format_number
from uemfs.policies.decision import estimate
from uemfs.policies.nodes import Addition, Demand, Nodes, Step
from uemfs.policies.waiting import Job, Waiting
from uemfs.registry.index import Index
from uemfs.registry.placing.placer import Order, Placer
from uemfs.registry.queue.discipline import Discipline
from uemfs.registry.queue.holds import Holds
from uemfs.registry.queue.line import Info, Line, Waiter
from uemfs.registry.queue.past import needs_of
from uemfs.registry.queue.survey import Survey


class Batch(Line):
    def __init__(self, index: Index, placer: Placer, discipline: Discipline, holds: Holds) -> None:
        super().__init__(index, placer)
        self._discipline, self._holds = discipline, holds
        self._survey = Survey(index, placer, holds.epoch)
        self._jobs: dict[str, Job] = {}
        self._numbers: set[int] = set()
        self._declined: dict[str, str] = {}  # by kind: why the placement policy took too few nodes
        self._estimates: dict[str, float] | None = None
        # The jobs of the kinds that could start. Kept up to date, or None when that is not easy.
        self._waiting: Waiting | None = None
        self._demands: dict[str, Demand] = {}  # of those kinds
        self._basis: tuple[int, set[str]] = (-1, set())  # the survey's edition, and what is shut
        self._youngest = 0

    def hear(self, patch: Patch) -> bool:
        """Whether that change to a node calls for a new decision."""
        return self._survey.hear(patch) or bool(self._declined)

    def start_afresh(self) -> None:
        self._waiting = None

    def join(self, order: Order) -> Waiter:
        waiter = super().join(order)
        job = self._jobs[waiter.id] = self._job(order)
        while job.number in self._numbers:
            job.number += 1
        self._numbers.add(job.number)
        if len(self._kinds[job.kind]) == 1:
            self._admit(waiter)
        if job.number <= self._youngest:
            self._waiting = None
        elif self._waiting is not None and job.kind in self._demands:
            self._waiting.add(self._prioritised(job))
        self._youngest, self._estimates = max(self._youngest, job.number), None
        return waiter

    def leave(self, waiter: Waiter) -> None:
        if self._by_job.get(waiter.id) is waiter:
            super().leave(waiter)
            job = self._jobs.pop(waiter.id)
            self._numbers.remove(job.number)
            if self._waiting is not None and job in self._waiting:
                self._waiting.remove(job)
            if waiter.kind not in self._kinds:
                self._demands.pop(waiter.kind, None)

    async def deal(self) -> bool:
        self._estimates, waited = None, len(self)
        self._declined.clear()
        if waited:
            await self._discipline.past.load()
        while self._by_job:
            machine = self._machine()
            decision = await self._discipline.decide(machine)
            if decision and await self._follow(decision.steps, machine.unused()):
                self._holds.want(decision.holds)
                break
            self._waiting = None  # the decision took jobs out that have not started
        else:
            self._holds.want({})
        return len(self) < waited

    def standing(self, jobs: list[str]) -> dict[str, Info]:
        standings = super().standing(jobs)
        if standings and self._estimates is None:
            self._estimates = estimate(self._machine(), self._holds.wanted, self._affordable())
        held = {hold.job for holds in self._holds.wanted.values() for hold in holds}
        for job_id, info in standings.items():
            job, start = self._jobs[job_id], (self._estimates or {}).get(job_id, inf)
            start = max(start - time.monotonic(), 0) + time.time()
            if (opens := self._opens(job.queue)) is not None:
                start = opens
            if job_id in held:
                info["reason"] += "; room is held for it"
            if job.queue:
                info["queue"] = job.queue
            for key, value in ("estimated_start", start), ("time", job.limit):
                info[key] = "" if value == inf else format_number(value)
        return standings

    async def _follow(self, steps: list[Step], machine: Nodes) -> bool:
        """False if it is to be decided anew, as when the placement policy leaves a job no room."""
        for step in steps:
            if isinstance(step, dict):
                machine.honour(step)
                continue
            job_id = step if isinstance(step, str) else step.job
            waiter, job = self._by_job.get(job_id), self._jobs.get(job_id)
            if not waiter or not job:
                return False
            order = waiter.order
            if isinstance(step, Addition):
                order = replace(order, want=msgspec.structs.replace(order.want, borrows=step.room))
                names = machine.room_to_add(job, step)
            else:
                names = machine.room_for(job)
            room = list(filter(None, map(self._index.records.get, names)))
            plan = await self._placer.plan(order, room)
            if not plan:
                if len(room) >= job.nodes:
                    self._declined[job.kind] = order.declined
                return False
            del plan.nodes[job.nodes :]  # the others may be meant for the jobs that follow
            machine.occupy(job, plan.nodes)
            self._give(waiter, plan)
        return True

    def _machine(self) -> Nodes:
        settings, now = self._discipline.settings, time.time()
        closed = {name for name in settings.queues if not settings.is_open(name, now)}
        if (basis := (self._survey.edition, closed.union(self._declined))) != self._basis:
            earlier, self._demands, self._basis = self._demands, {}, basis
            for alike in self._kinds.values():
                self._admit(alike[0])
            if earlier.keys() != self._demands.keys():
                self._waiting = None
        if self._waiting is None:
            jobs = (job for job in self._jobs.values() if job.kind in self._demands)
            self._waiting = Waiting(map(self._prioritised, jobs))
        return Nodes(self._waiting, time.monotonic(), self._survey.records(settings), self._demands)

    def _admit(self, waiter: Waiter) -> None:
        """Let the discipline see jobs of this kind, if they could start."""
        is_shut_out = self._basis[1] & {waiter.kind, waiter.order.queue}
        if not is_shut_out and (demand := self._survey.demand(waiter.order)):
            self._demands[waiter.kind] = demand

    def _kind(self, order: Order) -> str:
        return self._job(order).kind

    def _job(self, order: Order) -> Job:
        want, num, submitted = order.want, order.query.num, order.submitted
        needs = needs_of(order.query.terms) + "/alone" * order.alone
        cpus = order.query.amounts["cpus"]
        if want.whole:
            cpus = max(cpus, *(it.total("cpus") for it in self._index.records.values()))
        asked = num, num * cpus, want.time_s, order.queue
        return Job(want.job, int(submitted * 1e6), submitted, want.user, *asked, needs=needs)

    def _prioritised(self, job: Job) -> Job:
        queue = self._discipline.settings.queues.get(job.queue)
        job.prioritise(queue.priority if queue else 0)
        return job

    def _opens(self, name: str) -> float | None:
        """When the queue opens, if it is closed."""
        settings, now = self._discipline.settings, time.time()
        hours = None if settings.is_open(name, now) else settings.queues[name].hours
        return hours.next_change(now, settings.zone) if hours else None

    def _reason(self, waiter: Waiter) -> str:
        settings, queue = self._discipline.settings, waiter.order.queue
        if (opens := self._opens(queue)) is not None:
            then = datetime.fromtimestamp(opens, settings.zone)
            return f"waiting for the queue {queue} to open, on {then:%a at %H:%M}"
        if waiter.kind in self._declined:
            cause = self._declined[waiter.kind]
            return f"waiting for resources (the policy takes too few of the free nodes; {cause})"
        reason = super()._reason(waiter)
        if kept := settings.kept_nodes(time.time())[0]:
            return f"{reason}; the prime shift keeps {kept} for interactive work"
        if len(self._placer.candidates(waiter.order)) >= waiter.order.query.num:
            return f"{reason}; under {settings.discipline}, its turn has not come"
        return reason

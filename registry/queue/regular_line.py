"""The line of ordinary jobs, which the discipline orders."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from math import inf

import msgspec

from uemfs.model.record import Patch
from uemfs.model.resources import Hold
from uemfs.model.units import format_number
from uemfs.peer.pacing import Slices, in_slices
from uemfs.policies.decision import estimate
from uemfs.policies.live_machine import Addition, LiveMachine, Step
from uemfs.policies.waiting import Job
from uemfs.registry.index import Index
from uemfs.registry.placing.reserver import Allowed, PendingJob, Reserver
from uemfs.registry.queue.candidates import Candidates
from uemfs.registry.queue.discipline import ActiveDiscipline
from uemfs.registry.queue.history import needs_of
from uemfs.registry.queue.holds import QueueHolds
from uemfs.registry.queue.line import Info, Waiter, WaitingLine
from uemfs.registry.queue.window import Window


class RegularLine(WaitingLine):
    def __init__(
        self, index: Index, reserver: Reserver, discipline: ActiveDiscipline, holds: QueueHolds
    ) -> None:
        super().__init__(index, reserver)
        self._discipline, self._holds = discipline, holds
        self._candidates = Candidates(index, reserver, holds.epoch)
        self._jobs: dict[str, Job] = {}
        self._numbers: set[int] = set()
        self.window = Window(self._kinds, self._jobs, index, self._candidates, discipline)
        self._declined = self.window.declined
        self._estimates: dict[str, float] | None = None
        self._has_started = False  # in this round

    def hear(self, patch: Patch) -> bool:
        """Whether that change to a node calls for a new decision."""
        return self._candidates.hear(patch) or bool(self._declined)

    def join(self, pending: PendingJob) -> Waiter:
        waiter = super().join(pending)
        job = self._jobs[waiter.id] = self._job(pending)
        while job.number in self._numbers:
            job.number += 1
        self._numbers.add(job.number)
        self.window.joined(job, is_last=self._kinds[job.kind][-1] is waiter)
        self._estimates = None
        return waiter

    def leave(self, waiter: Waiter) -> None:
        if self._by_job.get(waiter.id) is waiter:
            super().leave(waiter)
            job = self._jobs.pop(waiter.id)
            self._numbers.remove(job.number)
            self.window.left(job)

    async def schedule(self) -> bool:
        self._estimates, self._has_started = None, False
        self.window.renew(self._declined)
        self._declined.clear()
        if self._by_job:
            await self._discipline.past.load()
        holds, has_room = await self._decide()
        self._holds.want(holds)
        async for page in in_slices(self.window.pages() if has_room else ()):
            if has_room:
                more_holds, has_room = await self._decide(page)
                if more_holds and not holds:
                    self._holds.want(holds := more_holds)
        return self._has_started

    async def queue_info(self, jobs: list[str]) -> dict[str, Info]:
        if self._estimates is None and not self._by_job.keys().isdisjoint(jobs):
            machine = await self.window.machine()
            self._estimates = estimate(machine, self._holds.wanted, self._most_explained())
        infos = await super().queue_info(jobs)
        held = {hold.job for holds in self._holds.wanted.values() for hold in holds}
        for job_id, info in infos.items():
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
        return infos

    async def _decide(self, page: Sequence[str] = ()) -> tuple[dict[str, list[Hold]], bool]:
        """Start all that may start. Returns the holds that are due, and whether room was free."""
        slices = Slices()
        while True:
            if not self._by_job:
                self.window.start_afresh()
                return {}, False
            machine = await self.window.machine(page)
            decision = await self._discipline.decide(machine)
            if not decision or not await self._follow(decision.steps, machine.unused()):
                self.window.renew({job.kind for job in machine.started})
            elif not decision.is_cut_short:
                return decision.holds, machine.has_room
            await slices.pause_if_due()

    async def _follow(self, steps: list[Step], machine: LiveMachine) -> bool:
        """False if it is to be decided anew, as when the placement policy leaves a job no room."""
        async for step in in_slices(steps):
            if isinstance(step, dict):
                machine.apply_holds(step)
                continue
            job_id = step if isinstance(step, str) else step.job
            waiter, job = self._by_job.get(job_id), self._jobs.get(job_id)
            if not waiter or not job:
                return False
            pending = waiter.pending
            if isinstance(step, Addition):
                want = msgspec.structs.replace(pending.want, borrows=step.room)
                pending = replace(pending, want=want)
                names = machine.room_to_add(job, step)
            else:
                names = machine.room_for(job)
            choice = await self._reserver.choose(pending, Allowed(names, bool))
            if not choice:
                if len(names) >= job.nodes:
                    self._declined[job.kind] = pending.declined
                    self.window.renew([job.kind])
                return False
            machine.occupy(job, choice.nodes)
            self._give(waiter, choice)
            self._has_started = True
        return True

    def _kind(self, pending: PendingJob) -> str:
        return self._job(pending).kind

    def _job(self, pending: PendingJob) -> Job:
        want, num, submitted = pending.want, pending.query.num, pending.submitted
        needs = needs_of(pending.query.terms) + "/alone" * pending.alone
        cpus = pending.query.amounts["cpus"]
        if want.whole:
            cpus = max(cpus, *(it.total("cpus") for it in self._index.records.values()))
        asked = num, num * cpus, want.time_s, pending.queue
        return Job(want.job, int(submitted * 1e6), submitted, want.user, *asked, needs=needs)

    def _opens(self, name: str) -> float | None:
        """When the queue opens, if it is closed."""
        settings, now = self._discipline.settings, time.time()
        hours = None if settings.is_open(name, now) else settings.queues[name].hours
        return hours.next_change(now, settings.zone) if hours else None

    def _reason(self, waiter: Waiter) -> str:
        settings, queue = self._discipline.settings, waiter.pending.queue
        if (opens := self._opens(queue)) is not None:
            then = datetime.fromtimestamp(opens, settings.zone)
            return f"waiting for the queue {queue} to open, on {then:%a at %H:%M}"
        if waiter.kind in self._declined:
            cause = self._declined[waiter.kind]
            return f"waiting for resources (the policy takes too few of the free nodes; {cause})"
        reason = super()._reason(waiter)
        if kept := settings.kept_nodes(time.time())[0]:
            return f"{reason}; the prime shift keeps {kept} for interactive work"
        if self._reserver.has_room(waiter.pending):
            return f"{reason}; under {settings.discipline}, its turn has not come"
        return reason

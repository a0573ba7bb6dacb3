"""A job with a `deadline=`: keeping room booked for it while it waits, and saying if it is late.

A deadline that cannot be met is refused when it is given. After that the job is never ended for
it: if its room is lost and no other is found, it waits like any job, and is flagged.
"""

import asyncio
import errno
import math
import time

from uemfs.jobs.job import HomeJob
from uemfs.jobs.tasks.task_list import TaskList
from uemfs.model import deadline, events
from uemfs.model.query import Terms, parse
from uemfs.peer.concurrency import PATIENCE_S, patiently, quietly
from uemfs.peer.messages.booking import Book, KeepBooking, SiteAnswer, Unbook
from uemfs.peer.requests import TOP

LOOK_S = 1.0  # between looks at a running job's progress
SLACK_S = 1.0  # as when it was booked
ASK_AGAIN_S = 30.0  # for room, while it has none
LEAST_FLAGGED_S = 10.0  # doubled each time, so that a wavering estimate makes few events


async def book_new(job: HomeJob) -> None:
    """Book room for a draft, or raise the refusal."""
    submission = job.state.submission
    if submission.mode == "cloud":
        raise OSError(errno.EINVAL, "deadline= is for jobs that wait; use wait/ or queue/")
    answer = await _book(job, submission.terms)
    job.record(events.Booked(answer.site, time.time() + answer.start_s, submission.terms))


async def unbook_draft(job: HomeJob) -> None:
    """For one that will not be stored."""
    if booked := job.state.booked:
        await quietly(job.context.mesh.call(booked.site, Unbook(job.id), job.owner))


def follow_deadline(job: HomeJob) -> None:
    if job.state.query.has_deadline:
        job.part(DeadlineKeeper).follow()


async def check_deadline(job: HomeJob, terms: Terms) -> None:
    """Raises the refusal, if the job could not meet its deadline with those terms."""
    if job.state.settings.array or job.state.settings.element:
        raise ValueError("an array cannot have a deadline=; a task list can")
    await _book(job, terms, is_trial=True)


async def _book(job: HomeJob, terms: Terms, is_trial: bool = False) -> SiteAnswer:
    state, query = job.state, parse(terms)
    deadline.check(query)
    if state.submission.beneath:
        raise OSError(errno.EINVAL, "deadline= is for the whole site; use its top wait/ or queue/")
    begins, ends = deadline.window(query, state.submitted_at)
    needs = deadline.needs(query, state.submitted_at)

    async def ask() -> SiteAnswer:
        now = time.time()
        times = max(now - state.submitted_at, 0), begins - now, ends - now
        request = Book(job.id, needs, *times, is_trial=is_trial)
        return await job.context.mesh.call(TOP, request, job.owner)

    answer = await patiently(ask)
    if answer.is_in_time:
        return answer
    fault = f"no site can finish it by {deadline.clock_text(ends)}"
    if answer.end_s == math.inf:
        raise OSError(errno.EBUSY, f"{fault}, or promise any time; at {answer.site}, {answer.why}")
    soonest = deadline.clock_text(math.ceil(time.time() + answer.end_s))
    raise OSError(errno.EBUSY, f"{fault}; the earliest possible is {soonest}, at {answer.site}")


class DeadlineKeeper:
    """A part of the job. Each step looks only at its state, so it goes on after a restart."""

    def __init__(self, job: HomeJob) -> None:
        self._job, self._state = job, job.state
        self.site = job.state.booked.site if job.state.booked else ""  # where room may be held
        self._refused: object = None  # the `_basis` on which no room was found
        self._flagged_at, self._flagged_s = 0.0, LEAST_FLAGGED_S
        self._task: asyncio.Task[None] | None = None

    def follow(self) -> None:
        if not self._task or self._task.done():
            self._task = self._job.tasks.start(self._follow())

    async def until_settled(self) -> None:
        """Until it has room, or is known to have none."""
        await self._job.changes.until(lambda: self._is_booked or self._refused == self._basis)

    @property
    def _basis(self) -> tuple[Terms, int]:
        return self._state.submission.terms, len(self._state.earlier_attempts)

    @property
    def _is_booked(self) -> bool:
        booked = self._state.booked
        return booked is not None and booked.terms == self._state.submission.terms

    @property
    def _wants_room(self) -> bool:
        state = self._state
        is_waiting = not (state.attempt or state.abort or state.outcome or state.stopped)
        return is_waiting and state.query.has_deadline

    async def _follow(self) -> None:
        job, state = self._job, self._state
        try:
            while self.site or (not state.outcome and state.query.has_deadline):
                try:
                    await self._step()
                except OSError:  # from the store
                    await asyncio.sleep(LOOK_S)
        finally:
            if job.is_erased and self.site:
                await self._unbook()

    async def _step(self) -> None:
        job, state = self._job, self._state
        if not self._wants_room:
            if self.site:
                return await self._give_up()
            self._judge_progress()
            await job.changes.next(LOOK_S)
        elif self._is_booked:
            await self._keep()
        elif state.offer:
            await job.changes.next()
        else:
            await self._book_again()
        return None

    async def _keep(self) -> None:
        """Until the job needs other room or none, or its site no longer holds any."""
        job, request, site = self._job, KeepBooking(self._job.id), self.site
        patience_s = job.context.times.lost_after_s

        async def keep() -> None:
            await quietly(
                patiently(lambda: job.context.mesh.call(site, request, job.owner), patience_s)
            )

        keeping = job.tasks.start(keep())
        keeping.add_done_callback(lambda _: job.changes.notify())
        try:
            await job.changes.until(
                lambda: keeping.done() or not (self._wants_room and self._is_booked)
            )
        finally:
            is_lost = keeping.done()
            keeping.cancel()
        if is_lost and self._wants_room:
            job.record(events.Unbooked())
            job.watch.interrupt_placing()

    async def _book_again(self) -> None:
        job, basis = self._job, self._basis
        try:
            answer = await _book(job, basis[0])
        except OSError as error:
            await self._give_up()
            if self._wants_room and basis == self._basis:
                if not self._state.late:
                    job.record(events.Late(str(error.strerror)))
                self._refused = basis
                job.changes.notify()
                await job.changes.until(
                    lambda: basis != self._basis or not self._wants_room, ASK_AGAIN_S
                )
            return
        if self.site != answer.site:
            await self._unbook()
        self.site = answer.site
        if self._wants_room and not self._state.offer:
            job.record(events.Booked(answer.site, time.time() + answer.start_s, basis[0]))
            if self._refused == basis:  # it has been waiting in the ordinary line
                job.watch.interrupt_placing()
            self._refused = None

    async def _give_up(self) -> None:
        if self._state.booked and not self._state.outcome:
            self._job.record(events.Unbooked())
        await self._unbook()

    async def _unbook(self) -> None:
        """If the site is away, it drops the booking itself, since nobody keeps it."""
        job, site = self._job, self.site
        if site:
            request = Unbook(job.id)
            await quietly(
                patiently(lambda: job.context.mesh.call(site, request, job.owner), PATIENCE_S)
            )
        self.site = ""

    def _judge_progress(self) -> None:
        job, state, now = self._job, self._state, time.time()
        ends = deadline.window(state.query, state.submitted_at)[1] + SLACK_S
        expected = math.inf
        if state.started:
            counts = job.part(TaskList).counts() if state.is_list else {}
            expected = job.live.projected_end(state, counts)
        if now > ends:
            fault = "its deadline has passed"
        elif ends < expected < math.inf:
            fault = f"by its progress it needs {expected - ends + SLACK_S:.0f} s past its deadline"
        else:
            if state.late and expected <= ends and now > self._flagged_at + self._flagged_s:
                job.record(events.OnTime())
                self._flagged_s *= 2
            return
        if not state.late and not state.abort:
            job.record(events.Late(fault))
            self._flagged_at = now

"""Answering nodes' reports. Only what this home is known to have released is discarded."""

from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.jobs.lifecycle.statuses import apply_status
from uemfs.model.names import number_of
from uemfs.model.resources import Ticket
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.home import GrantStatus, Report, ReportAction, ReportActions
from uemfs.peer.pacing import in_slices

MAX_REPORT_INTERVAL_S = 10.0
REPORTS_BEFORE_LOST = 5


class ReportReceiver:
    def __init__(self, home: Home) -> None:
        self._home, self._context = home, home.context

    async def answer(self, report: Report, origin: Origin) -> ReportActions:
        await self._context.store.database.checkpoints.wait()
        self._home.reconciler.notice_report(origin.server)
        again_in_s = self._context.times.lost_after_s / REPORTS_BEFORE_LOST
        actions: list[ReportAction] = []
        unknown, unwanted = set[Ticket](), set[Ticket]()
        async for status in in_slices(report.statuses):
            if status.is_over and not status.unstarted and self._has_ended(status.ticket):
                actions.append("keep")  # as for most launched jobs, which need not be read for this
                continue
            job = self._job(status.ticket)
            actions.append(self._action(job, status, origin))
            if not job and actions[-1] == "keep":
                unknown.add(status.ticket)
        async for ticket in in_slices(report.kept):
            if not self._is_stored(ticket):
                (unknown if self._is_wanted(ticket, origin, True) else unwanted).add(ticket)
        again_in_s = min(MAX_REPORT_INTERVAL_S, again_in_s)
        return ReportActions(actions, again_in_s, frozenset(unwanted), frozenset(unknown))

    def _action(self, job: HomeJob | None, status: GrantStatus, origin: Origin) -> ReportAction:
        ticket = status.ticket
        if job and (
            ticket == job.watch.requested
            or job.state.is_offered(ticket)
            or job.state.has_attempt(ticket)
        ):
            origin.caller.require_owner(job.id, job.state.user, or_admin=False)
            return apply_status(job, origin.server, status)
        if status.unstarted:  # nobody will give it a command, but jobs may run inside it
            return "keep" if status.has_inner and not self._is_released(ticket) else "discard"
        if job:  # it has run since the copy that this home was started from
            abort, is_its = job.state.abort, job.state.user == origin.caller.user
            was_killed = abort and abort.final and abort.state == "killed"
            return "kill" if is_its and was_killed else "keep"
        return "keep" if self._is_wanted(ticket, origin, status.is_over) else "discard"

    def _job(self, ticket: Ticket) -> HomeJob | None:
        try:
            is_stored = self._is_stored(ticket)
            return self._home.find(ticket.job, or_released=True) if is_stored else None
        except FileNotFoundError:
            return None

    def _is_stored(self, ticket: Ticket) -> bool:
        number = number_of(ticket.job)
        is_stored = number in self._home.active or self._context.store.has(number)
        return is_stored and ticket.incarnation == self._context.incarnation

    def _has_ended(self, ticket: Ticket) -> bool:
        return number_of(ticket.job) not in self._home.active and self._is_stored(ticket)

    def _is_released(self, ticket: Ticket) -> bool:
        is_ours = ticket.incarnation == self._context.incarnation
        return is_ours and self._context.store.releases.has(number_of(ticket.job))

    def _is_wanted(self, ticket: Ticket, origin: Origin, has_ended: bool) -> bool:
        """Of a job that is not stored."""
        if self._is_released(ticket):
            return False
        return self._home.note_unknown(ticket, origin.server, origin.caller.user, has_ended)

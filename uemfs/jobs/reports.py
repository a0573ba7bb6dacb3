"""Answering nodes' reports. Only what this home is known to have released is discarded."""

import time

from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.job import Attempt
from uemfs.model.names import number_of
from uemfs.model.resources import Ticket
from uemfs.peer import uptime
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.home import GrantStatus, Report, ReportAction, ReportActions
from uemfs.peer.pacing import in_slices

MAX_REPORT_INTERVAL_S = 10.0
REPORTS_BEFORE_LOST = 5
PROMPT_S = 1.0  # what is reported sooner than this after it happened is not dated back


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
        if job and (ticket == job.watch.requested or job.state.has_attempt(ticket)):
            origin.caller.require_owner(job.id, job.state.user, or_admin=False)
            return _apply_status(job, origin.server, status)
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

    def _is_released(self, ticket: Ticket) -> bool:
        is_ours = ticket.incarnation == self._context.incarnation
        return is_ours and self._context.store.releases.has(number_of(ticket.job))

    def _is_wanted(self, ticket: Ticket, origin: Origin, has_ended: bool) -> bool:
        """Of a job that is not stored."""
        if self._is_released(ticket):
            return False
        return self._home.note_unknown(ticket, origin.server, origin.caller.user, has_ended)


def _apply_status(job: HomeJob, node: str, status: GrantStatus) -> ReportAction:
    """For an attempt that the job has had, or is being given."""
    state, attempt, ticket = job.state, job.state.attempt, status.ticket
    if ticket == job.watch.requested:
        return "wait"
    if not any(it.ticket == ticket and it.ranks_on(node) for it in state.attempts):
        return "discard"
    if state.outcome or not attempt or attempt.ticket != ticket:
        return "kill"
    job.watch.on_heard(node)
    if uptime.has_just_resumed():
        return "wait"  # its durations may be stale, so have it sent again
    own_ranks = attempt.ranks_on(node)
    if status.readings:
        job.live.on_readings(status.readings, own_ranks)
    job.watch.on_status(node, status)
    if status.revoked:
        _note_revocation(job, attempt, status)
    if set(status.unenforced) - state.unenforced:
        job.record(events.Unenforced(status.unenforced))
    _note_start(job, attempt, status)
    for rank, outcome in status.outcomes.items():
        if rank in own_ranks and rank not in attempt.outcomes:
            ended_at = _dated(attempt, status.ended_ago_s.get(rank, 0))
            job.record(events.Exited(rank, outcome), ended_at)
    was_given_up = state.is_list and not attempt.unfinished_on(node) and node in state.lost_nodes
    return "kill" if state.abort or was_given_up else "keep"


def _note_revocation(job: HomeJob, attempt: Attempt, status: GrantStatus) -> None:
    state = job.state
    never_ran = not state.started or len(attempt.nodes) == 1
    if status.evicted:
        job.abort("lost", status.revoked, preempted=status.preempted)
    elif status.preempted or (status.lapsed and never_ran and state.submission.mode == "queue"):
        job.abort("killed", status.revoked, preempted=True)  # so it is queued again
    else:
        job.abort("killed", status.revoked, final=True)


def _note_start(job: HomeJob, attempt: Attempt, status: GrantStatus) -> None:
    """A group has started once any member has, so this is for a job with one node."""
    ago_s, is_alone = status.started_ago_s, len(attempt.nodes) == 1
    if ago_s is None or not is_alone or not attempt.started_at:
        return
    if attempt.outcomes or job.watch.is_start_dated:
        return
    if (began := time.time() - max(ago_s, 0)) > attempt.started_at + PROMPT_S:
        job.record(events.Delayed(), began)
    job.watch.on_start_dated()


def _dated(attempt: Attempt, ago_s: float) -> float | None:
    return max(time.time() - ago_s, attempt.started_at or 0) if ago_s > PROMPT_S else None

"""Recording what a node says of a job's grant."""

import time

from uemfs.jobs.changing.limits import RunningLimits
from uemfs.jobs.elastic.following import NodeFollower
from uemfs.jobs.job import HomeJob
from uemfs.jobs.lifecycle.launching import accept_offer
from uemfs.model import events
from uemfs.model.attempt import Attempt
from uemfs.model.outcome import Outcome
from uemfs.peer import uptime
from uemfs.peer.messages.home import GrantStatus, ReportAction
from uemfs.peer.messages.node import Vacate

PROMPT_S = 1.0  # what is reported sooner than this after it happened is not dated back


def apply_status(job: HomeJob, node: str, status: GrantStatus) -> ReportAction:
    """For an attempt that the job has had, or is being given."""
    state, ticket = job.state, status.ticket
    if ticket == job.watch.requested or (state.is_offered(ticket) and status.unstarted):
        return "wait"
    if state.offer and state.is_offered(ticket) and node in state.offer.placed.nodes:
        accept_offer(job)
    attempt = state.attempt
    if attempt and not state.outcome and (action := _outside_attempt(job, attempt, node, status)):
        return action
    if not any(it.has_had(node, ticket) for it in state.attempts):
        return "discard"
    if state.outcome or not attempt or not attempt.ranks_on(node):
        return "kill"
    if attempt.ticket_on(node) != ticket:
        return "kill"
    job.watch.on_heard(node)
    if uptime.has_just_resumed():
        return "wait"  # its durations may be stale, so have it sent again
    own_ranks = attempt.ranks_on(node)
    if status.readings:
        job.live.on_readings(status.readings, own_ranks)
    job.watch.on_status(node, status)
    if status.is_changing:
        job.part(RunningLimits).finish_soon(attempt)
    if status.must_leave and state.started and (state.is_list or state.settings.warn):
        job.part(NodeFollower).start()
    if status.revoked and status.unstarted and state.started and ticket != attempt.ticket:
        for rank in attempt.unfinished_on(node):  # the list can do without a node that never began
            job.record(events.Exited(rank, Outcome("done", 0)))
    elif status.revoked:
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


def _outside_attempt(
    job: HomeJob, attempt: Attempt, node: str, status: GrantStatus
) -> ReportAction | None:
    """For a node that the job is about to move to, or has given back."""
    if attempt.destination and attempt.destination.ticket == status.ticket:
        return "keep" if node in attempt.destination.nodes and not status.revoked else "discard"
    if (node, status.ticket) not in attempt.removed:
        return None
    if status.revoked or job.state.abort:
        return "discard"
    job.tasks.start(job.context.mesh.scatter([node], Vacate(status.ticket), job.owner))
    return "wait"  # a node that does not know `Vacate` lets the lease run out once it is idle


def _note_revocation(job: HomeJob, attempt: Attempt, status: GrantStatus) -> None:
    state = job.state
    never_ran = not state.started or len(attempt.nodes) == 1
    may_wait = state.submission.mode == "queue" or state.moves > 0
    if status.evicted:
        job.abort("lost", status.revoked, preempted=status.preempted)
    elif status.preempted or (status.lapsed and never_ran and may_wait):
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

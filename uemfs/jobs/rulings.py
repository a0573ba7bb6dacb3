"""What a home makes of a node's report on one of its jobs."""

import time

from uemfs.jobs.job import Job
from uemfs.model import events
from uemfs.peer.messages.home import Ruling, Status


def rule(job: Job, node: str, status: Status) -> Ruling:
    state, run, ticket = job.state, job.state.run, status.ticket
    if ticket == job.placing:
        return "wait"
    if not any(it.placed.ticket == ticket and it.ranks_on(node) for it in state.runs):
        return "discard"
    if state.outcome or not run or run.placed.ticket != ticket:
        return "kill"
    own_ranks = run.ranks_on(node)
    job.live.readings |= {it: status.readings[it] for it in status.readings if it in own_ranks}
    status.readings = {}  # which are no news to the driver
    if job.statuses.get(node) != status:
        job.statuses[node] = status
        job.changes.notify()
    if node in job.heard:
        job.heard[node] = time.monotonic()
    if status.evicted:
        job.doom("lost", status.revoked, preempted=status.preempted)
    elif status.revoked:
        job.doom("killed", status.revoked, final=not status.preempted, preempted=status.preempted)
    if set(status.unenforced) - state.unenforced:
        job.record(events.Unenforced(status.unenforced))
    for rank, outcome in status.outcomes.items():
        if 0 <= rank < run.size and run.node_of(rank) == node and rank not in run.outcomes:
            job.record(events.Exited(rank, outcome))
    was_given_up = state.is_list and not run.unfinished_on(node) and node in state.lost_nodes
    return "kill" if state.doom or was_given_up else "keep"

"""Telling a node how a job was started."""

import errno

from uemfs.jobs.job import HomeJob
from uemfs.jobs.lifecycle.launching import start_under
from uemfs.peer.messages.node import Start
from uemfs.peer.requests import Caller


def start_of(job: HomeJob, node: str, caller: Caller) -> Start:
    caller.require_owner(job.id, job.state.user, or_admin=False)
    if not (attempt := job.state.attempt) or not attempt.ranks_on(node):
        raise OSError(errno.ESRCH, f"{job.id} is not running on {node}")
    return start_under(job, attempt, attempt.ticket_on(node))

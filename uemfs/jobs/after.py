"""`after=`: a job asks for nodes only once others have succeeded, and ends if one does not."""

import asyncio
import errno
import math

from uemfs.jobs.job import Job
from uemfs.model import events
from uemfs.model.names import home_of
from uemfs.peer.concurrency import PATIENCE_S, patiently
from uemfs.peer.messages.home import Describe, Part


async def await_predecessors(job: Job, wait: bool) -> None:
    """Returns once they have succeeded or it is doomed. Without `wait`, ENOENT if they have not."""
    state = job.state
    if not state.query.after or (state.queued and state.queued.cleared):
        return
    watches = [job.tasks.start(_fault_of(job, other, wait)) for other in set(state.query.after)]
    try:
        for watch in asyncio.as_completed(watches):
            if fault := await watch:
                if not wait:
                    raise OSError(errno.ENOENT, fault)
                job.doom("killed", fault, final=True)
                return
    finally:
        for watch in watches:
            watch.cancel()
    if wait:
        job.record(events.Queued())


async def _fault_of(job: Job, other: str, wait: bool) -> str:
    """Why the other job has not succeeded; empty if it has."""
    if other == job.id:
        return "it cannot come after itself"
    mesh, request = job.house.mesh, Describe(Part(other), until="ended" if wait else "now")
    try:
        brief = await patiently(
            lambda: mesh.call(home_of(other), request, job.owner), math.inf if wait else PATIENCE_S
        )
    except OSError as error:
        return f"it was to come after {other}, but {error.strerror}"
    if brief.outcome is None:
        lack = "was released" if wait else "has not ended; use wait/ or queue/"
        return f"it was to come after {other}, which {lack}"
    if brief.outcome.state == "done":
        return ""
    ending = f"{brief.outcome.state}, exit {brief.outcome.exit}"
    return f"it was to come after {other}, which did not succeed ({ending})"

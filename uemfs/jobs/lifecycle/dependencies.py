"""`after=`: a job asks for nodes only once others have succeeded, and ends if one does not."""

import asyncio
import errno
import math

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.names import home_of
from uemfs.peer.concurrency import PATIENCE_S, patiently
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.home import Describe, HadSucceeded, JobPart
from uemfs.peer.messages.registry import WasForgotten
from uemfs.peer.requests import TOP, Caller
from uemfs.peer.sharing import SharedWaits

_answers = SharedWaits[str]()  # any number of jobs may come after one


async def await_predecessors(job: HomeJob, wait: bool) -> None:
    """Until they have succeeded or it is aborted. Without `wait`, ENOENT if they have not."""
    state = job.state
    if not state.query.after or (state.queued and state.queued.cleared):
        return None
    others = set(state.query.after) - state.preceded_by
    watches = [job.tasks.start(_watch(job, other, wait)) for other in others]
    try:
        for watch in asyncio.as_completed(watches):
            other, fault = await watch
            others.remove(other)
            await job.context.store.database.checkpoints.wait("after")
            if fault and not wait:
                raise OSError(errno.ENOENT, fault)
            if fault:
                return job.abort("killed", fault, final=True)
            if wait and others:  # its home may be gone by the time that the others succeed
                job.record(events.Preceded(other))
    finally:
        for watch in watches:
            watch.cancel()
    if wait:
        job.record(events.Queued())
    return None


async def _watch(job: HomeJob, other: str, wait: bool) -> tuple[str, str]:
    """The other job, and why it has not succeeded; that is empty if it has."""
    if other == job.id:
        return other, "it cannot come after itself"
    question = job.context.mesh, other, job.owner, wait, job.is_recovered
    why = await _answers.result(question, lambda: _ask_patiently(*question))
    return other, why and f"it was to come after {other}, {why}"


async def _ask_patiently(
    mesh: Mesh, other: str, caller: Caller, wait: bool, was_known: bool
) -> str:
    async def ask() -> str:
        nonlocal was_known
        try:
            return await _why_not_succeeded(mesh, other, caller, wait, was_known)
        except OSError as error:
            was_known |= error.errno == errno.EHOSTDOWN
            raise

    try:
        return await patiently(ask, math.inf if wait else PATIENCE_S)
    except OSError as error:
        return f"but {error.strerror}"


async def _why_not_succeeded(
    mesh: Mesh, other: str, caller: Caller, wait: bool, was_known: bool
) -> str:
    home, request = home_of(other), Describe(JobPart(other), until="ended" if wait else "now")
    try:
        outcome = (await mesh.call(home, request, caller)).outcome
    except FileNotFoundError:
        try:
            if await mesh.call(home, HadSucceeded(other)):
                return ""
        except FileNotFoundError:  # a registry that has lost its state knows no server at first
            if was_known and not await mesh.call(TOP, WasForgotten(home)):
                raise OSError(errno.EHOSTDOWN, f"{home} has yet to come back") from None
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
        raise
    if outcome is None:
        return "which was released" if wait else "which has not ended; use wait/ or queue/"
    if outcome.state == "done":
        return ""
    return f"which did not succeed ({outcome.state}, exit {outcome.exit})"

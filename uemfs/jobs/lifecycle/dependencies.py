"""A job's conditions: it asks for nodes only once other jobs have ended, or its time has come.

If another job ends in a way that `after=` or `afternotok=` rules out, this one ends too.
"""

import asyncio
import errno
import math
import time
from typing import NamedTuple

from uemfs.jobs.job import HomeJob
from uemfs.model import describe, events
from uemfs.model.names import home_of, split_element
from uemfs.peer.concurrency import PATIENCE_S, patiently
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.home import Describe, HadFailed, HadSucceeded, JobPart
from uemfs.peer.messages.registry import WasForgotten
from uemfs.peer.pacing import pacer_for
from uemfs.peer.requests import TOP, Caller
from uemfs.peer.sharing import SharedWaits

CLOCK_CHECK_S = 60.0  # the clock may be set, or the host may sleep


class _Ending(NamedTuple):
    has_succeeded: bool | None  # None if it has not ended, or nobody knows how
    words: str


_answers = SharedWaits[_Ending]()  # any number of jobs may come after one


async def await_conditions(job: HomeJob, wait: bool) -> None:
    """Until they are met or it is aborted. Without `wait`, ENOENT if they are not."""
    state = job.state
    if not state.query.has_conditions or (state.queued and state.queued.cleared):
        return
    begins_at = describe.begin_time(state) or 0
    if not wait and begins_at > time.time():
        raise OSError(errno.ENOENT, "the time of its begin= has not come; use wait/ or queue/")
    await _await_predecessors(job, wait, is_last=not begins_at)
    while not state.abort and (left_s := begins_at - time.time()) > 0:
        await asyncio.sleep(min(left_s + 0.001, CLOCK_CHECK_S))
        await pacer_for("begin").turn()
    if wait and not state.abort:
        job.record(events.Queued())


async def _await_predecessors(job: HomeJob, wait: bool, is_last: bool) -> None:
    others = set(job.state.query.predecessors - job.state.preceded_by)
    watches = [job.tasks.start(_watch(job, other, wait)) for other in others]
    try:
        for watch in asyncio.as_completed(watches):
            other, fault = await watch
            others.remove(other)
            await job.context.store.database.checkpoints.wait("after")
            if fault and not wait:
                raise OSError(errno.ENOENT, fault)
            if fault:
                # The elements that an array had started before a `set` are left to finish.
                return job.abort("killed", fault, final=not job.state.is_array)
            if wait and (others or not is_last):  # its home may be gone by the time of the rest
                job.record(events.Preceded(other))
    finally:
        for watch in watches:
            watch.cancel()
    return None


async def _watch(job: HomeJob, other: str, wait: bool) -> tuple[str, str]:
    """The other job, and why this one cannot follow it; that is empty if it can."""
    if split_element(other)[0] == job.id:
        return other, "it cannot come after itself"
    question = job.context.mesh, other, job.owner, wait, job.is_recovered
    has_succeeded, words = await _answers.result(question, lambda: _ask_patiently(*question))
    requests = job.state.query.requests
    if has_succeeded and other in requests.get("afternotok", ()):
        return other, f"it was to come after a failure of {other}, {words}"
    if has_succeeded is None or (not has_succeeded and other in requests.get("after", ())):
        return other, f"it was to come after {other}, {words}"
    return other, ""


async def _ask_patiently(
    mesh: Mesh, other: str, caller: Caller, wait: bool, was_known: bool
) -> _Ending:
    async def ask() -> _Ending:
        nonlocal was_known
        try:
            return await _ending_of(mesh, other, caller, wait, was_known)
        except OSError as error:
            was_known |= error.errno == errno.EHOSTDOWN
            raise

    try:
        return await patiently(ask, math.inf if wait else PATIENCE_S)
    except OSError as error:
        return _Ending(None, f"but {error.strerror}")


async def _ending_of(
    mesh: Mesh, other: str, caller: Caller, wait: bool, was_known: bool
) -> _Ending:
    job, index = split_element(other)
    home, request = home_of(job), Describe(JobPart(job, task=index), "ended" if wait else "now")
    try:
        outcome = (await mesh.call(home, request, caller)).outcome
    except FileNotFoundError as absence:
        try:
            if await mesh.call(home, HadSucceeded(job)):
                return _Ending(True, "which succeeded")
            has_failed = await mesh.call(home, HadFailed(job)) if index is None else None
            if has_failed:
                return _Ending(False, f"but {absence.strerror}")
        except FileNotFoundError:  # a registry that has lost its state knows no server at first
            if was_known and not await mesh.call(TOP, WasForgotten(home)):
                raise OSError(errno.EHOSTDOWN, f"{home} has yet to come back") from None
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
        raise
    if outcome is None and wait:
        return _Ending(False, "which was released")
    if outcome is None:
        return _Ending(None, "which has not ended; use wait/ or queue/")
    if outcome.state == "done":
        return _Ending(True, "which succeeded")
    return _Ending(False, f"which did not succeed ({outcome.state}, exit {outcome.exit})")

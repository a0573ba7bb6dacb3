"""The verb `migrate`. It stores the request, which `following.py` then carries out."""

import errno
from collections.abc import Sequence

from uemfs.jobs.changing.limits import RunningLimits
from uemfs.jobs.changing.terms import checked_change, path_elements, require_staying, shortfall
from uemfs.jobs.elastic.following import NodeFollower
from uemfs.jobs.elastic.moving import why_immovable
from uemfs.jobs.elastic.request import avoiding
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.attempt import Attempt
from uemfs.model.changes import key_of
from uemfs.model.query import Query, parse
from uemfs.peer.requests import Caller


async def migrate(job: HomeJob, words: Sequence[str], caller: Caller) -> None:
    """`words` change its terms as for `set`, but a new `name` holds for this move alone."""
    state, words, by = job.state, path_elements(words), caller.user or "an admin"
    async with job.part(RunningLimits).lock:
        attempt = _running_attempt(job)
        if [it.lower() for it in words] == ["off"]:
            if attempt.move:
                job.record(events.Staying())
            return
        if fault := why_immovable(job):
            raise OSError(errno.EINVAL, f"{job.id} cannot move, since {fault}")
        if state.stopped:
            raise OSError(errno.EBUSY, f"{job.id} is stopped; `start` it first")
        is_pinned = "name" in map(key_of, state.submission.terms)
        to = tuple(it for it in words if key_of(it) == "name" and not is_pinned)
        lasting = [it for it in words if it not in to]
        change = await checked_change(job, lasting, caller) if lasting else None
        query = parse(change.terms) if change else state.query
        _check_terms(job, query)
        elsewhere = parse(query.terms + to + avoiding(attempt.unfinished()))
        if not job.context.has_providers and (lack := await shortfall(job, elsewhere.terms)):
            raise ValueError(f"no other nodes could serve it, since {lack}")
        if _running_attempt(job) is not attempt:
            raise OSError(errno.ESRCH, f"{job.id} has been started anew meanwhile")
        job.record(events.Migrating(by, to, change))
    job.part(NodeFollower).start()


def _running_attempt(job: HomeJob) -> Attempt:
    state, attempt = job.state, job.state.attempt
    if not attempt or not state.started or state.abort or state.outcome or attempt.is_over:
        raise OSError(errno.ESRCH, f"{job.id} has stopped running")
    require_staying(job)
    job.require_edit_left()
    return attempt


def _check_terms(job: HomeJob, new: Query) -> None:
    old = job.state.query
    keys = {*old.requests, *new.requests}
    if others := sorted(it for it in keys if old.requests.get(it) != new.requests.get(it)):
        raise ValueError(f"its terms say where the job goes; change {others[0]} with `set`")
    has_same_share = (old.amounts, old.whole) == (new.amounts, new.whole)
    if new.mem_like != old.mem_like or (job.state.is_list and not has_same_share):
        raise ValueError("what it has of each node cannot change in this way; use `requeue K=V`")

"""The verb `set`. A waiting job may change any term, and one with nodes its `time` and `mem`."""

import errno
from collections.abc import Sequence
from contextlib import suppress

from uemfs.jobs.changing.limits import RunningLimits
from uemfs.jobs.changing.stopping import require_answer
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.changes import changed_terms, key_of
from uemfs.model.names import home_of, split_element
from uemfs.model.query import Query, Terms, parse
from uemfs.model.term_table import DEPENDENCIES
from uemfs.peer.messages.home import Describe, JobPart
from uemfs.peer.messages.registry import CheckTerms, Feasible, GetQueueInfo
from uemfs.peer.requests import TOP, Caller

_LIMITS = {"time", "mem"}


async def set_terms(job: HomeJob, words: Sequence[str], caller: Caller) -> None:
    state, words = job.state, path_elements(words)
    async with job.part(RunningLimits).lock:
        job.require_edit_left()
        while True:
            await job.changes.until(lambda: not state.abort or state.outcome or job.is_erased)
            if state.outcome or job.is_erased:
                advice = "`requeue K=V` runs it again with other terms"
                raise OSError(errno.ESRCH, f"{job.id} has ended; {advice}")
            await job.until_answered()
            require_answer(job)
            if state.attempt:
                return await _set_limits(job, words)
            submission = state.submission
            change = await checked_change(job, words, caller)
            if state.submission is submission and not (state.attempt or state.offer or state.abort):
                job.record(change)
                return job.watch.interrupt_placing()


def path_elements(words: Sequence[str]) -> list[str]:
    """Terms may be separate words, or be joined by slashes as in a path."""
    elements = [element for word in words for element in word.split("/") if element]
    if words and not elements:
        raise ValueError("give the terms to change, as in `set time=2h mem=8G`")
    return elements


async def checked_change(job: HomeJob, words: Sequence[str], caller: Caller) -> events.Changed:
    """The event that gives the job these terms for its next placing. Raises the refusal."""
    state, mesh = job.state, job.context.mesh
    terms = changed_terms(state.submission.terms, words)
    _check_against_job(job, terms)
    await _check_other_jobs(job, parse(terms))
    await mesh.call(TOP, CheckTerms(parse(terms).needs), job.owner)
    shortfall = "" if job.context.has_providers else await _shortfall(job, terms)
    # One that waits for nodes to join may go on doing so.
    if shortfall and not await _shortfall(job, state.submission.terms):
        hint = "; to rename a job, use `tag name=NEW`" * shortfall.startswith("name=")
        raise ValueError(f"no nodes could serve it, since {shortfall}{hint}")
    if "priority" not in map(key_of, words):
        return events.Changed(terms)
    if state.has_admin_priority and not caller.admin:
        raise OSError(errno.EACCES, f"an admin has set the priority of {job.id}; ask one")
    is_admins = caller.admin and "priority" in parse(terms).requests
    return events.Changed(terms, is_admins and await _speaks_for_admins(job, caller))


def _check_against_job(job: HomeJob, terms: Terms) -> None:
    state, old, new = job.state, job.state.query, parse(terms)
    if not new.whole and (shortage := state.settings.shortage(new.amounts["cpus"])):
        raise ValueError(f"procs and threads: {shortage}")
    if state.splices and (new.spot or new.num != old.num):
        raise ValueError(f"{job.id} is spliced, so it keeps its num= and cannot become a spot job")
    if (state.members or state.late_splices) and new.num != old.num:
        raise ValueError(f"the ranks of {job.id} have settings or splices, so it keeps its num=")
    if job.id == new.inside or job.id in new.predecessors:
        raise ValueError(f"{job.id} cannot wait for itself")


async def _check_other_jobs(job: HomeJob, new: Query) -> None:
    """A job is ended if it waits in vain, and a slip in `set` must not do that."""
    for key in (*DEPENDENCIES, "in"):
        for other in _named(new, key) - _named(job.state.query, key):
            whole, element = split_element(other)
            request = Describe(JobPart(whole))
            outcome = (await job.context.mesh.call(home_of(whole), request, job.owner)).outcome
            if outcome and element is None and key != "afterany":
                is_met = key == ("after" if outcome.state == "done" else "afternotok")
                if not is_met:
                    raise ValueError(f"{key}={other} can never hold: that job is {outcome.state}")


def _named(query: Query, key: str) -> set[str]:
    ids = query.requests.get(key, ())
    return {ids} if isinstance(ids, str) else set(ids)


async def _shortfall(job: HomeJob, terms: Terms) -> str:
    try:
        await job.context.mesh.call(TOP, Feasible(parse(terms).needs), job.owner)
    except FileNotFoundError as error:
        return str(error.strerror).partition("; ask for less")[0]
    return ""


async def _speaks_for_admins(job: HomeJob, caller: Caller) -> bool:
    """Whether the queue takes this home's word for it. It does not take a node's."""
    mesh = job.context.mesh
    try:
        await mesh.call(TOP, CheckTerms((), as_admin=True), Caller(job.state.user, admin=True))
    except PermissionError:
        if caller.user == job.state.user:
            return False
        fault = f"{job.id} has its home at {mesh.name}, whose word does not order the queue"
        raise OSError(errno.EACCES, f"{fault}; `stop` the jobs that are to wait for it") from None
    return True


async def _set_limits(job: HomeJob, words: Sequence[str]) -> None:
    state, attempt, mesh = job.state, job.state.attempt, job.context.mesh
    assert attempt
    placed, keys = attempt.placed, set(map(key_of, words))
    if others := sorted(keys - _LIMITS):
        fault = f"{job.id} has its nodes, so only time and mem can change, not {', '.join(others)}"
        raise OSError(errno.EBUSY, f"{fault}; `requeue K=V` starts it afresh")
    terms = changed_terms(state.submission.terms, words, placed.time_s, placed.amounts.get("mem"))
    query, mem = parse(terms), placed.amounts.get("mem", 0)
    if "time" in keys and not query.time_s:
        raise ValueError("give a running job one limit, as in time=2h or time=+30m")
    if "mem" in keys and not query.amounts.get("mem"):
        raise ValueError("give a running job one size, as in mem=8G or mem=+1G")
    if "mem" in keys and not mem:
        fault = f"{job.id} was started without mem=, so it has no limit to change"
        raise OSError(errno.EBUSY, f"{fault}; `requeue mem=SIZE` starts it with one")
    if "mem" in keys and state.is_boot:
        raise OSError(errno.EBUSY, f"the machine of {job.id} got its memory when it was booted")
    if "time" in keys and placed.queue:
        in_queue = changed_terms(terms, [f"queue={placed.queue}"])
        await mesh.call(TOP, CheckTerms(parse(in_queue).needs), job.owner)
    with suppress(OSError):  # it answers once the nodes have the holds that are due
        await mesh.call(TOP, GetQueueInfo([]))
    limits = events.JobLimits(
        query.time_s if "time" in keys else placed.time_s,
        query.amounts["mem"] if "mem" in keys else mem,
    )
    await job.part(RunningLimits).change(attempt, events.Changed(terms, limits=limits))

"""The memory that a job asks for without naming it: with `mem=auto`, and after it has run out."""

import errno

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.describe import name_of
from uemfs.model.job import JobState
from uemfs.model.outcome import ran_out_of_memory
from uemfs.model.query import Terms
from uemfs.model.units import format_size, parse_size
from uemfs.peer.messages.registry import ChooseMemory
from uemfs.peer.requests import TOP


def may_need_other_memory(state: JobState) -> bool:
    return bool(state.earlier_attempts) or state.query.mem_like is not None


async def choose_memory(job: HomeJob) -> None:
    """Before each try at placing it. Once its terms have been changed, this does nothing."""
    state, submission = job.state, job.state.submission
    asked, like = state.query.amounts.get("mem", 0), state.query.mem_like
    if asked and asked == _exhausted(state):
        request = ChooseMemory(submission.terms, least=2 * asked)
    elif not asked and like is not None:
        if not (like or state.has_command):
            fault = "mem=auto goes by the job's name, and outside queue/ it has none yet"
            raise OSError(errno.EINVAL, f"{fault}; write mem=auto:NAME")
        request = ChooseMemory(submission.terms, like=like or name_of(state))
    else:
        return
    try:
        chosen = await job.context.mesh.call(TOP, request, job.owner)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP or request.like:
            raise
        return  # under an older registry a retry keeps its memory, as it always has
    if chosen > asked and state.submission is submission:
        job.record(events.Changed(_with_memory(submission.terms, chosen)))


def _exhausted(state: JobState) -> int:
    """The limit at which its last attempt ran out, if it did."""
    last = state.earlier_attempts[-1] if state.earlier_attempts else None
    if last and any(ran_out_of_memory(it.reason) for it in last.outcomes.values()):
        return last.placed.amounts.get("mem", 0)
    return 0


def _with_memory(terms: Terms, size: int) -> Terms:
    """`mem=auto` stays, so that the history says whose like the job was."""
    short = format_size(size)
    kept = (it for it in terms if it[:4].lower() != "mem=" or it[4:8].lower() == "auto")
    return (*kept, f"mem={short if parse_size(short) == size else size}")

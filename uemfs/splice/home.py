"""The verb `splice`. The homes of both jobs store it; their nodes then move the data."""

import errno

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.events import JobSettings
from uemfs.model.job import JobState
from uemfs.model.names import home_of, is_job_id
from uemfs.model.splice import MAX_DESCRIPTOR, End, Splice
from uemfs.model.units import parse_count
from uemfs.peer.concurrency import patiently
from uemfs.peer.messages.home import GetInfo, JobPart
from uemfs.peer.requests import Caller
from uemfs.splice.ends import check_descriptor, resolved
from uemfs.splice.late_home import splice_late
from uemfs.splice.messages import Tap


async def splice(job: HomeJob, rank: int | None, words: list[str], caller: Caller) -> None:
    """At the receiver's home. Raises ValueError for bad words."""
    sender = _end(words[0], _descriptor(words[1]))
    receiver, width = resolved(job.state, End(job.id, _descriptor(words[2]), rank))
    if sender.descriptor == 0 or receiver.descriptor in (1, 2):
        raise ValueError("FROM_FD is written and TO_FD is read; a plain pipe is `splice JOB 1 0`")
    if sender.overlaps(receiver):
        raise ValueError("a descriptor cannot feed itself")
    request, mesh = Tap(sender, receiver, width), job.context.mesh
    if job.state.has_command or await _has_command(job, sender, caller):
        await splice_late(job, sender, receiver, width)
        return
    _check_free(job.state, receiver)
    sender = await patiently(lambda: mesh.call(home_of(sender.job), request, caller))
    _check_free(job.state, receiver)
    job.record(events.Spliced(Splice(receiver, sender, True, caller.user)))


async def _has_command(job: HomeJob, sender: End, caller: Caller) -> bool:
    if sender.job == job.id:
        return job.state.has_command
    request = GetInfo(JobPart(sender.job))
    info = await patiently(lambda: job.context.mesh.call(home_of(sender.job), request, caller))
    return bool(info.get("command")) or info["state"] != "new"


def tap(job: HomeJob, request: Tap, caller: Caller) -> End:
    """At the sender's home, which the receiver's home asks."""
    caller.require_owner(job.id, job.state.user)
    sender, width = resolved(job.state, request.sender)
    if width != request.width:
        raise OSError(
            errno.EINVAL,
            f"splice: {width} members would send and {request.width} receive; groups of one size"
            " are joined rank to rank, and one member is named as ID/RANK",
        )
    wanted = Splice(sender, request.receiver, False, caller.require_user())
    if wanted not in job.state.splices:
        _check_free(job.state, sender)
        job.record(events.Spliced(wanted))
    return sender


def check_settings(state: JobState, settings: JobSettings) -> None:
    """Raise EINVAL if they would undo the job's splices."""
    if state.spliced_ends and settings.procs != state.settings.procs:
        raise OSError(errno.EINVAL, f"`procs` must come before the splices of {state.id}")
    for it in state.splices:
        _check_compatible(settings, it.near)
    if state.late_splices and settings.stdin is not None:
        raise OSError(errno.EINVAL, f"the input of {state.id} cannot be both a file and a splice")


def _check_free(state: JobState, end: End) -> None:
    if state.has_command or state.outcome or state.abort:
        raise OSError(
            errno.EBUSY, f"{state.id} has its command or has ended; splice before either job starts"
        )
    if state.query.spot:
        raise OSError(errno.EINVAL, f"{state.id} is a spot job, and a splice cannot be replayed")
    check_descriptor(state, end)
    _check_compatible(state.settings, end)


def _check_compatible(settings: JobSettings, end: End) -> None:
    if settings.retry:
        raise OSError(errno.EINVAL, f"a splice cannot be replayed, so {end.job} cannot `retry` too")
    if end.descriptor < 3 and (settings.stdin, settings.stdout, settings.stderr)[end.descriptor]:
        raise OSError(errno.EINVAL, f"{end} cannot be both a file and a splice")


def _end(path: str, descriptor: int) -> End:
    *_, before, last = "", *path.rstrip("/").lower().split("/")
    if is_job_id(last):
        return End(last, descriptor)
    if is_job_id(before) and last.isascii() and last.isdigit():
        return End(before, descriptor, parse_count(last, least=0))
    raise ValueError(f"{path[-80:]!r} is not a job; give its id, ID/RANK or its directory")


def _descriptor(word: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 5 and int(word) <= MAX_DESCRIPTOR):
        raise ValueError(f"{word[:40]!r} is not a descriptor, which is from 0 to {MAX_DESCRIPTOR}")
    return int(word)

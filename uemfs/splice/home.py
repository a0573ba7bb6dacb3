"""The verb `splice`. The homes of both jobs store it; their nodes then move the data."""

import errno

from msgspec.structs import replace

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.events import JobSettings
from uemfs.model.job import JobState
from uemfs.model.names import home_of, is_job_id
from uemfs.model.splice import MAX_DESCRIPTOR, End, Splice
from uemfs.model.units import parse_count
from uemfs.peer.concurrency import patiently
from uemfs.peer.requests import Caller
from uemfs.splice.messages import Tap

MAX_SPLICES = 4096


async def splice(job: HomeJob, rank: int | None, words: list[str], caller: Caller) -> None:
    """At the receiver's home. Raises ValueError for bad words."""
    sender = _end(words[0], _descriptor(words[1]))
    receiver, width = _resolved(job.state, End(job.id, _descriptor(words[2]), rank))
    if sender.descriptor == 0 or receiver.descriptor in (1, 2):
        raise ValueError("FROM_FD is written and TO_FD is read; a plain pipe is `splice JOB 1 0`")
    if sender.overlaps(receiver):
        raise ValueError("a descriptor cannot feed itself")
    _check_free(job.state, receiver)
    request, mesh = Tap(sender, receiver, width), job.context.mesh
    sender = await patiently(lambda: mesh.call(home_of(sender.job), request, caller))
    _check_free(job.state, receiver)
    job.record(events.Spliced(Splice(receiver, sender, True, caller.user)))


def tap(job: HomeJob, request: Tap, caller: Caller) -> End:
    """At the sender's home, which the receiver's home asks."""
    caller.require_owner(job.id, job.state.user)
    sender, width = _resolved(job.state, request.sender)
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
    if state.splices and settings.procs != state.settings.procs:
        raise OSError(errno.EINVAL, f"`procs` must come before the splices of {state.id}")
    for it in state.splices:
        _check_compatible(settings, it.near)


def _check_free(state: JobState, end: End) -> None:
    if state.has_command or state.outcome or state.abort:
        raise OSError(
            errno.EBUSY, f"{state.id} has its command or has ended; splice before either job starts"
        )
    if state.query.spot:
        raise OSError(errno.EINVAL, f"{state.id} is a spot job, and a splice cannot be replayed")
    if any(it.near.overlaps(end) for it in state.splices):
        raise OSError(errno.EBUSY, f"{end} is spliced already; a descriptor takes one splice")
    if len(state.splices) >= MAX_SPLICES:
        raise OSError(errno.E2BIG, f"a job may have {MAX_SPLICES} splices")
    _check_compatible(state.settings, end)


def _check_compatible(settings: JobSettings, end: End) -> None:
    if settings.retry:
        raise OSError(errno.EINVAL, f"a splice cannot be replayed, so {end.job} cannot `retry` too")
    if end.descriptor < 3 and (settings.stdin, settings.stdout, settings.stderr)[end.descriptor]:
        raise OSError(errno.EINVAL, f"{end} cannot be both a file and a splice")


def _resolved(state: JobState, end: End) -> tuple[End, int]:
    """With the rank of a lone member filled in; and how many members it stands for."""
    size = state.query.num * state.members_per_node
    if end.rank is not None and end.rank >= size:
        raise OSError(errno.ENOENT, f"{state.id} has no member {end.rank}")
    if end.rank is None and size > 1:
        return end, size
    return replace(end, rank=end.rank or 0), 1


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

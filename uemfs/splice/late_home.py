"""Late splices at the homes: making one, and judging the sender's stored output."""

import errno

from msgspec.structs import replace

from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.job import JobState
from uemfs.model.names import home_of
from uemfs.model.outcome import Outcome
from uemfs.model.splice import BROKEN, End, LateSplice
from uemfs.node.shepherd.wire import OUTPUT_LOST
from uemfs.peer.concurrency import patiently
from uemfs.peer.messages.late_splices import CanPullStored, CheckSender, SenderState, TapStored
from uemfs.peer.requests import Caller
from uemfs.splice.ends import check_descriptor, resolved

_ONLY_STANDARD = "once either job has its command, a splice goes from descriptor 1 or 2 to 0"


async def splice_late(job: HomeJob, sender: End, receiver: End, width: int) -> None:
    state, mesh = job.state, job.context.mesh
    await job.until_answered()
    if sender.descriptor > 2 or receiver.descriptor:
        check_descriptor(state, receiver)
        raise OSError(errno.EBUSY, f"{_ONLY_STANDARD}; make others before either job starts")
    _check_receiver(state, receiver)
    request = TapStored(sender, receiver, width)
    made = await patiently(lambda: mesh.call(home_of(sender.job), request, job.owner))
    if sender.job == job.id and (made.sender.rank is None or receiver.rank in (None, sender.rank)):
        raise ValueError("a member cannot read its own stored output")
    nodes = state.attempt.unfinished() if state.attempt else []
    for answer in (await mesh.scatter(nodes, CanPullStored(), job.owner)).values():
        if isinstance(answer, OSError) and answer.errno == errno.EOPNOTSUPP:
            raise answer
    _check_receiver(state, receiver)
    job.record(events.SplicedLate(made))


def tap_stored(job: HomeJob, request: TapStored, caller: Caller) -> LateSplice:
    """An admin has no more rights here, since the receiver's node reads as the job's owner."""
    state, sender = job.state, request.sender
    caller.require_owner(job.id, state.user, or_admin=False)
    _, width = resolved(state, sender)
    is_by_rank = width > 1 and request.width > 1 and not (state.is_list or state.is_array)
    if is_by_rank and width != request.width:
        raise OSError(
            errno.EINVAL,
            f"splice: {width} members would send and {request.width} receive; groups of one size"
            " are joined rank to rank, and one member is named as ID/RANK",
        )
    if any(it.near.overlaps(sender) for it in state.splices):
        raise OSError(errno.EBUSY, f"{sender} is spliced already, so its output is not stored")
    made = LateSplice(sender, request.receiver, is_by_rank)
    made = replace(made, run=_run_of(state, made.of(0).sender))
    if fault := _fault(state, made):
        raise OSError(errno.EINVAL, f"{sender} cannot be spliced: {fault}")
    return made


async def check_sender(home: Home, request: CheckSender, caller: Caller) -> SenderState:
    splice, sender = request.splice, request.splice.sender
    try:
        job = home.find(sender.job)
    except FileNotFoundError:
        return SenderState("that job has been released")
    state = job.state
    caller.require_owner(job.id, state.user, or_admin=False)

    def is_over() -> bool:
        is_alone = sender.rank is not None and not state.may_have_other_attempts
        return bool(state.outcome or state.released or (is_alone and _outcomes(state, sender)))

    await job.changes.until(
        lambda: is_over() or (not request.until_ended and (state.started or state.is_array))
    )
    is_one_stream = sender.rank is not None or (state.size == 1 and not state.is_list)
    outcomes = _outcomes(state, sender) if is_one_stream else []
    size = sum(it.size_of(sender.stream) for it in outcomes)
    return SenderState(_fault(state, splice), size, is_over())


def _check_receiver(state: JobState, end: End) -> None:
    if state.outcome or state.abort:
        raise OSError(errno.EBUSY, f"{state.id} has ended; open a clone for a new job")
    check_descriptor(state, end)
    if state.is_list or state.settings.array:
        raise OSError(errno.EINVAL, f"{state.id} is a task list or an array, and has no input")
    if state.settings.stdin is not None:
        raise OSError(errno.EINVAL, f"{end} cannot be both a file and a splice")
    if state.submission.has_input:
        has_ended = state.input_has_ended(end.rank) or (end.rank is None and state.ended_inputs)
    else:  # it gets one only if its start has yet to be sent
        has_ended = state.has_command and bool(state.attempt or state.offer)
    if has_ended:
        raise OSError(errno.EPIPE, f"the input of {state.id} has ended, so it cannot be spliced")


def _run_of(state: JobState, sender: End) -> int:
    """A job's output has all its attempts, and a member's only the latest."""
    return state.requeues if sender.rank is None else len(state.earlier_attempts)


def _outcomes(state: JobState, sender: End) -> list[Outcome]:
    outcomes = state.attempt.outcomes if state.attempt else {}
    if sender.rank is None:
        return list(outcomes.values())
    return [outcomes[sender.rank]] if sender.rank in outcomes else []


def _fault(state: JobState, splice: LateSplice) -> str:
    """Why the sender's stored output is not all that it has written, or will not be."""
    sender, settings = splice.sender, state.settings
    if state.released:
        return "that job has been released"
    if settings.transient:
        return "its output goes to one client and is not stored, as with `uem run`"
    is_elsewhere = (settings.stdout, settings.stderr)[sender.descriptor - 1] is not None
    if is_elsewhere or any(it.near.overlaps(sender) for it in state.splices):
        return "it goes to a file or to another splice, and is not stored"
    if _run_of(state, splice.of(0).sender) != splice.run:
        return "that job has been run again"
    if state.outcome and not (state.started or state.earlier_attempts or state.is_array):
        return "that job ended before it started"
    own = [] if state.is_list else _outcomes(state, sender)  # other nodes redo a lost one's tasks
    is_whole = sender.rank is not None and own and own[0].state in ("done", "failed")
    for ending in own if is_whole else filter(None, [*own, state.outcome, state.abort]):
        if ending.state == "lost" or BROKEN in ending.reason or OUTPUT_LOST in ending.reason:
            return f"that job is {ending.state}: {ending.reason[:500]}"
    return ""

"""What each verb does to a job."""

import errno
import signal

from uemfs.jobs import settings
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.commands import Command, signal_of
from uemfs.model.describe import SHELL
from uemfs.peer.messages.node import Kill, Signal
from uemfs.peer.requests import Caller
from uemfs.splice.home import splice
from uemfs.terminal.home import resize

_FOR_MEMBERS = ("signal", "kill", "stop", "start", "eof")


async def obey(job: HomeJob, rank: int | None, command: Command, caller: Caller) -> None:
    """All but `release` and `hold`, which are the home's business."""
    verb = command.verb
    if rank is not None and verb not in (*_FOR_MEMBERS, "splice"):
        raise OSError(errno.EINVAL, f"a member knows only splice, {', '.join(_FOR_MEMBERS)}")
    # An admin may end or mark another's job, but never decide what runs as that user.
    caller.require_owner(job.id, job.state.user, verb in (*_FOR_MEMBERS, "tag", "untag"))
    try:
        match verb:
            case "exec" | "sh" | "boot":
                argv = (*SHELL, *command.arguments) if verb == "sh" else command.arguments
                await _execute(job, events.CommandSet(argv, is_boot=verb == "boot"))
            case "signal" | "stop" | "start":
                await _signal(job, rank, signal_of(command))
            case "kill":
                await _kill(job, rank, caller)
            case "splice":
                await splice(job, rank, command.words, caller)
            case "pty" if job.state.has_command and job.state.settings.pty:
                await resize(job, *settings.window_of(command))
            case "eof":
                end_input(job, rank)
            case "detach":
                if job.state.held:
                    job.record(events.Detached())
            case "tag" | "untag":
                settings.tag(job, command)
            case "progress" | "figure":
                job.live.obey(job.state, command)
            case "caller":
                settings.inherit(job, command)
            case _:
                settings.prepare(job, command)
    except ValueError as error:
        raise OSError(errno.EINVAL, f"{verb}: {error}") from None


def end_input(job: HomeJob, rank: int | None) -> None:
    state = job.state
    rank = rank if state.run and state.run.size > 1 else None
    if not state.outcome and not state.input_has_ended(rank):
        job.record(events.Eof(rank))


async def _execute(job: HomeJob, command: events.CommandSet) -> None:
    state = job.state
    settings.require_no_command(job, "exec")
    if not command.argv[0]:
        raise ValueError("the program's name is empty")
    if state.settings.tasktime:
        raise ValueError("`tasktime` limits the tasks of a list; limit a command with time=")
    is_placed = state.run is not None
    job.record(command)
    if is_placed:
        await job.until_launched()
        if fault := job.watch.start_fault:
            await job.changes.until(lambda: state.outcome or state.earlier_runs, 1.0)
            raise OSError(fault.errno, fault.reason)


async def _kill(job: HomeJob, rank: int | None, caller: Caller) -> None:
    run = job.state.run
    if rank is None or (run and run.size == 1):
        job.abort("killed", f"killed by {caller.user or 'an admin'}", final=True)
    elif run and rank not in run.outcomes:
        await job.context.mesh.call(run.node_of(rank), Kill(run.placed.ticket, rank), job.owner)


async def _signal(job: HomeJob, rank: int | None, number: int) -> None:
    state, run = job.state, job.state.run
    if state.outcome:
        raise OSError(errno.ESRCH, f"{job.id} has ended, so there is nothing to signal")
    if not run or not state.started:
        raise OSError(errno.ESRCH, f"{job.id} has not started; `kill` ends it in any state")
    await job.until_launched()
    nodes = list(run.unfinished()) if rank is None else [run.node_of(rank)]
    answers = await job.context.mesh.scatter(
        nodes, Signal(run.placed.ticket, number, rank), job.owner
    )
    is_whole = (rank is None or run.size == 1) and state.run is run and not state.outcome
    if is_whole and number == (signal.SIGCONT if state.stopped else signal.SIGSTOP):
        job.record(events.Continued() if state.stopped else events.Stopped())
    for answer in answers.values():
        if isinstance(answer, OSError):
            raise answer

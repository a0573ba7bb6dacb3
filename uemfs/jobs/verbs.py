"""What each verb does to a job."""

import errno
import signal

import msgspec

from uemfs.jobs import splicing
from uemfs.jobs.job import Job
from uemfs.model import events, tags
from uemfs.model.commands import Command, signal_of
from uemfs.model.describe import SHELL
from uemfs.model.units import parse_count, parse_duration
from uemfs.peer.messages.node import Kill, Resize, Signal
from uemfs.peer.requests import Caller

MAX_ENVIRONMENT_BYTES = 2 << 20
MAX_EDITS = 20_000  # each is an event, and all are replayed
MAX_PATH_BYTES = 4096
MAX_RETRIES = 1000
DEFAULT_WINDOW = 24, 80

_FOR_MEMBERS = ("signal", "kill", "stop", "start", "eof")
_PATHS = ("dir", "stdin", "stdout", "stderr")
_FLAGS = ("failfast", "label", "transient", "mpi", "malleable")


async def obey(job: Job, rank: int | None, command: Command, caller: Caller) -> None:
    """All but `release` and `hold`, which are the home's business."""
    verb = command.verb
    if rank is not None and verb not in (*_FOR_MEMBERS, "splice"):
        raise OSError(errno.EINVAL, f"a member knows only splice, {', '.join(_FOR_MEMBERS)}")
    # An admin may end or mark another's job, but never decide what runs as that user.
    caller.require_owner(job.id, job.state.user, verb in (*_FOR_MEMBERS, "tag", "untag"))
    is_report = verb in ("progress", "figure", "caller") and job.state.has_command
    if job.edits >= MAX_EDITS and not is_report and verb not in (*_FOR_MEMBERS, "exec", "sh", "boot", "detach"):
        raise OSError(errno.EDQUOT, f"a job's tags and settings may change {MAX_EDITS} times")
    try:
        match verb:
            case "exec" | "sh" | "boot":
                argv = (*SHELL, *command.arguments) if verb == "sh" else command.arguments
                await _execute(job, events.Commanded(argv, is_boot=verb == "boot"))
            case "signal" | "stop" | "start":
                await _signal(job, rank, signal_of(command))
            case "kill":
                await _kill(job, rank, caller)
            case "splice":
                await splicing.splice(job, rank, command.words, caller)
            case "pty" if job.state.has_command and job.state.settings.pty:
                await _resize(job, *_window(command))
            case "eof":
                end_input(job, rank)
            case "detach":
                if job.state.held:
                    job.record(events.Detached())
            case "tag" | "untag":
                _tag(job, command)
            case "progress" | "figure":
                job.live.obey(job.state, command)
            case "caller":
                if not job.state.has_command and not job.state.outcome:
                    job.record(_inherited(*command.arguments))
            case _:
                _prepare(job, command)
    except ValueError as error:
        raise OSError(errno.EINVAL, f"{verb}: {error}") from None


def end_input(job: Job, rank: int | None) -> None:
    state = job.state
    rank = rank if state.run and state.run.size > 1 else None
    if not state.outcome and not state.input_has_ended(rank):
        job.record(events.Eof(rank))


def require_no_command(job: Job, verb: str) -> None:
    state = job.state
    if state.outcome or state.doom:
        raise OSError(errno.EBUSY, f"{job.id} has ended; open a clone for a new job")
    if state.has_command:
        raise OSError(
            errno.EBUSY,
            f"{job.id} already has its command; `{verb}` must come before it, or go to a new clone",
        )


async def _execute(job: Job, command: events.Commanded) -> None:
    state = job.state
    require_no_command(job, "exec")
    if not command.argv[0]:
        raise ValueError("the program's name is empty")
    if state.settings.tasktime:
        raise ValueError("`tasktime` limits the tasks of a list; limit a command with time=")
    is_placed = state.run is not None
    job.record(command)
    if is_placed:
        await job.changes.until(lambda: job.is_launched or state.outcome or state.earlier_runs)
        if fault := job.start_fault:
            await job.changes.until(lambda: state.outcome or state.earlier_runs, 1.0)
            raise OSError(fault.errno, fault.reason)


def _prepare(job: Job, command: Command) -> None:
    verb = command.verb
    require_no_command(job, verb)
    if verb == "env":
        variables = _variables(command.arguments)
        _check_size(job.state.variables | variables)
        job.record(events.Exported(variables))
        return
    settings = msgspec.structs.replace(job.state.settings, **{verb: _setting(command)})
    run, query = job.state.run, job.state.query
    cpus = run.placed.amounts["cpus"] if run else None if query.whole else query.amounts["cpus"]
    if cpus and (shortage := settings.shortage(cpus)):
        raise ValueError(shortage)
    splicing.check_settings(job.state, settings)
    job.record(events.Configured(settings))


def _setting(command: Command) -> object:
    if command.verb in _FLAGS:
        return True
    if command.verb in _PATHS:
        (path,) = command.arguments
        if not 0 < len(path) <= MAX_PATH_BYTES:
            raise ValueError(f"a path must have from 1 to {MAX_PATH_BYTES} bytes")
        return path
    if command.verb == "pty":
        return _window(command)
    if command.verb == "tasktime":
        if seconds := parse_duration(command.words[0]):
            return seconds
        raise ValueError("a time limit must be above zero")
    count = parse_count(command.words[0], least=0 if command.verb == "retry" else 1)
    if count > (most := MAX_RETRIES if command.verb == "retry" else 65536):
        raise ValueError(f"it may be {most} at most")
    return count


def _window(command: Command) -> tuple[int, int]:
    sizes = [parse_count(word, least=1) for word in command.words] or DEFAULT_WINDOW
    if len(sizes) != 2 or max(sizes) > 65535:
        raise ValueError("give both rows and columns, as in `pty 24 80`, or neither")
    return sizes[0], sizes[1]


async def _resize(job: Job, rows: int, columns: int) -> None:
    state = job.state
    if (run := state.run) and state.started:
        await job.changes.until(lambda: job.is_launched or state.outcome or state.run is not run)
        request = Resize(run.placed.ticket, rows, columns)
        await job.house.mesh.scatter(run.unfinished(), request, job.owner)
    elif not state.outcome:
        job.record(events.Configured(msgspec.structs.replace(state.settings, pty=(rows, columns))))


def _inherited(directory: bytes, umask: bytes, *variables: bytes) -> events.Inherited:
    environment = _variables(variables)
    _check_size(environment)
    return events.Inherited(directory, int(umask, 8) & 0o777, environment)


def _variables(words: tuple[bytes, ...]) -> events.Variables:
    pairs = [word.partition(b"=") for word in words]
    for key, equals, _ in pairs:
        if not key or not equals:
            raise ValueError(f"{(key + equals).decode(errors='replace')[:40]!r} is not NAME=VALUE")
    return {key: value for key, _, value in pairs}


def _check_size(variables: events.Variables) -> None:
    if sum(len(key) + len(value) for key, value in variables.items()) > MAX_ENVIRONMENT_BYTES:
        raise OSError(errno.E2BIG, f"an environment may have {MAX_ENVIRONMENT_BYTES >> 20} MiB")


def _tag(job: Job, command: Command) -> None:
    state = job.state
    owned = tags.JOB_KEYS | (state.run.placed.amounts if state.run else {}).keys()
    job.record(events.Tagged(tags.changes(command.verb, command.words, state.tags, owned)))


async def _kill(job: Job, rank: int | None, caller: Caller) -> None:
    run = job.state.run
    if rank is None or (run and run.size == 1):
        job.doom("killed", f"killed by {caller.user or 'an admin'}", final=True)
    elif run and rank not in run.outcomes:
        await job.house.mesh.call(run.node_of(rank), Kill(run.placed.ticket, rank), job.owner)


async def _signal(job: Job, rank: int | None, number: int) -> None:
    state, run = job.state, job.state.run
    if state.outcome:
        raise OSError(errno.ESRCH, f"{job.id} has ended, so there is nothing to signal")
    if not run or not state.started:
        raise OSError(errno.ESRCH, f"{job.id} has not started; `kill` ends it in any state")
    await job.changes.until(lambda: job.is_launched or state.outcome or state.run is not run)
    nodes = list(run.unfinished()) if rank is None else [run.node_of(rank)]
    answers = await job.house.mesh.scatter(
        nodes, Signal(run.placed.ticket, number, rank), job.owner
    )
    is_whole = (rank is None or run.size == 1) and state.run is run and not state.outcome
    if is_whole and number == (signal.SIGCONT if state.stopped else signal.SIGSTOP):
        job.record(events.Continued() if state.stopped else events.Stopped())
    for answer in answers.values():
        if isinstance(answer, OSError):
            raise answer

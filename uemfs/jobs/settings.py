"""The verbs that describe a job: its settings, environment and tags. Bad words raise ValueError."""

import errno

import msgspec

from uemfs.jobs.job import HomeJob
from uemfs.model import events, limits, tags
from uemfs.model.commands import Command
from uemfs.model.units import parse_count, parse_duration
from uemfs.splice.home import check_settings

MAX_ENVIRONMENT_BYTES = 2 << 20
MAX_EDITS = 20_000  # each is an event, and all are replayed
MAX_PATH_BYTES = 4096
MAX_RETRIES = 1000
DEFAULT_WINDOW = 24, 80

_PATHS = ("dir", "stdin", "stdout", "stderr")
_FLAGS = ("failfast", "label", "transient", "mpi", "malleable")


def require_no_command(job: HomeJob, verb: str) -> None:
    state = job.state
    if state.outcome or state.abort:
        raise OSError(errno.EBUSY, f"{job.id} has ended; open a clone for a new job")
    if state.has_command:
        raise OSError(
            errno.EBUSY,
            f"{job.id} already has its command; `{verb}` must come before it, or go to a new clone",
        )


def prepare(job: HomeJob, command: Command) -> None:
    verb = command.verb
    require_no_command(job, verb)
    require_edit_left(job)
    if verb == "env":
        variables = _variables(command.arguments)
        _check_size(job.state.variables | variables)
        job.record(events.EnvSet(variables))
        return
    settings = msgspec.structs.replace(job.state.settings, **{verb: _setting(command)})
    run, query = job.state.run, job.state.query
    cpus = run.placed.amounts["cpus"] if run else None if query.whole else query.amounts["cpus"]
    if cpus and (shortage := settings.shortage(cpus)):
        raise ValueError(shortage)
    check_settings(job.state, settings)
    job.record(events.Configured(settings))


def inherit(job: HomeJob, command: Command) -> None:
    """A mount sends this unasked, so once it is too late it is no error."""
    if not job.state.has_command and not job.state.outcome:
        require_edit_left(job)
        job.record(_inherited(*command.arguments))


def tag(job: HomeJob, command: Command) -> None:
    require_edit_left(job)
    state = job.state
    owned = tags.JOB_KEYS | (state.run.placed.amounts if state.run else {}).keys()
    job.record(events.Tagged(tags.changes(command.verb, command.words, state.tags, owned)))


def window_of(command: Command) -> tuple[int, int]:
    sizes = [parse_count(word, least=1) for word in command.words] or DEFAULT_WINDOW
    if len(sizes) != 2 or max(sizes) > 65535:
        raise ValueError("give both rows and columns, as in `pty 24 80`, or neither")
    return sizes[0], sizes[1]


def require_edit_left(job: HomeJob) -> None:
    if job.edits >= MAX_EDITS:
        raise OSError(errno.EDQUOT, f"a job's tags and settings may change {MAX_EDITS} times")


def _setting(command: Command) -> object:
    if command.verb in _FLAGS:
        return True
    if command.verb in _PATHS:
        (path,) = command.arguments
        if not 0 < len(path) <= MAX_PATH_BYTES:
            raise ValueError(f"a path must have from 1 to {MAX_PATH_BYTES} bytes")
        return path
    if command.verb == "pty":
        return window_of(command)
    if command.verb == "tasktime":
        if seconds := parse_duration(command.words[0]):
            return seconds
        raise ValueError("a time limit must be above zero")
    count = parse_count(command.words[0], least=0 if command.verb == "retry" else 1)
    if count > (most := MAX_RETRIES if command.verb == "retry" else 65536):
        raise ValueError(f"it may be {most} at most")
    return count


def _inherited(directory: bytes, umask: bytes, *variables: bytes) -> events.Inherited:
    environment = _variables(variables)
    _check_size(environment)
    return events.Inherited(directory, int(umask, 8) & 0o777, environment)


def _variables(words: tuple[bytes, ...]) -> events.Variables:
    pairs = [word.partition(b"=") for word in words]
    for key, equals, _ in pairs:
        if not key or not equals:
            raise ValueError(f"{(key + equals).decode(errors='replace')[:40]!r} is not NAME=VALUE")
    variables = {key: value for key, _, value in pairs}
    limits.parse(variables.get(limits.VARIABLE.encode(), b"").decode(errors="replace"))
    return variables


def _check_size(variables: events.Variables) -> None:
    if sum(len(key) + len(value) for key, value in variables.items()) > MAX_ENVIRONMENT_BYTES:
        raise OSError(errno.E2BIG, f"an environment may have {MAX_ENVIRONMENT_BYTES >> 20} MiB")

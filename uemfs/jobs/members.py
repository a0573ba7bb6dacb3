"""Members with a command, directory or variables of their own, written to `ID/RANK/ctl`."""

import errno
import time

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.events import MemberSettings
from uemfs.model.job import JobState

MAX_BYTES = 4 << 20  # of all that a job's members have of their own; each node is sent all of it


def require_no_own_command(state: JobState, rank: int, verb: str) -> None:
    if rank in state.commanded:
        fault = f"member {rank} of {state.id} already has its command"
        raise OSError(errno.EBUSY, f"{fault}; `{verb}` must come before it")


def configure_member(job: HomeJob, rank: int, added: MemberSettings) -> None:
    """The last member to get a command gives the job one too, and so starts it."""
    state = job.state
    job.require_edit_left()
    if state.settings.array or state.script:
        kind = "an array" if state.settings.array else "a batch job"
        raise ValueError(f"the members of {kind} have no settings of their own")
    if state.members_bytes + added.size > MAX_BYTES:
        fault = f"the members' own settings may have {MAX_BYTES >> 20} MiB in all"
        raise OSError(errno.E2BIG, f"{fault}; write what they share to proc/{job.id}/ctl")
    recorded: list[events.Event] = [events.MemberSet(rank, added)]
    if added.argv and len(state.commanded) + 1 >= state.planned_size:
        recorded.append(events.CommandSet(state.members[0].argv if rank else added.argv))
    job.record_all([(time.time(), it) for it in recorded])


def app_numbers(state: JobState) -> tuple[int, ...]:
    """Each rank's MPI_APPNUM: the different commands are counted in the order of the ranks."""
    if not (state.settings.mpi and state.commanded):
        return ()
    numbers: dict[tuple[bytes, ...], int] = {}
    commands = map(state.command_of, range(state.planned_size))
    return tuple(numbers.setdefault(argv, len(numbers)) for argv in commands)

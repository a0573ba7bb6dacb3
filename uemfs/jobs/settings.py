"""When a job's settings may still change."""

import errno

from uemfs.jobs.job import HomeJob

MAX_EDITS = 20_000  # each is an event, and all are replayed
MAX_PATH_BYTES = 4096


def require_no_command(job: HomeJob, verb: str) -> None:
    state = job.state
    if state.outcome or state.abort:
        raise OSError(errno.EBUSY, f"{job.id} has ended; open a clone for a new job")
    if state.has_command:
        raise OSError(
            errno.EBUSY,
            f"{job.id} already has its command; `{verb}` must come before it, or go to a new clone",
        )


def require_edit_left(job: HomeJob) -> None:
    if job.edits >= MAX_EDITS:
        raise OSError(errno.EDQUOT, f"a job's tags and settings may change {MAX_EDITS} times")

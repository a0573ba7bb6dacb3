"""`stop` and `start` for a job that waits. For one that runs they are signals."""

import errno

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.job import JobState
from uemfs.peer.requests import Caller


def is_waiting(state: JobState) -> bool:
    """Whether it is in the queue, or will be once it has its command."""
    may_wait = state.queued is not None or state.submission.mode == "queue"
    return may_wait and not (state.attempt or state.abort or state.outcome)


def require_answer(job: HomeJob) -> None:
    if offer := job.state.offer:
        fault = f"{job.id} was sent to {offer.placed.nodes[0]}, which has yet to say if it runs"
        raise OSError(errno.EBUSY, f"{fault}; try again later, or `kill` it")


def stop(job: HomeJob, caller: Caller) -> None:
    by = caller.user or "an admin"
    if not job.state.stopped or by not in (job.state.user, job.state.stopped_by):
        job.require_edit_left()
        job.record(events.Stopped(by))
        job.watch.interrupt_placing()


def start(job: HomeJob, caller: Caller) -> None:
    state = job.state
    if state.stopped and state.stopped_by != state.user and not caller.admin:
        fault = f"{job.id} was stopped by {state.stopped_by}"
        raise OSError(errno.EACCES, f"{fault}, so only an admin may start it")
    if state.stopped:
        job.record(events.Continued())


def check_release(state: JobState) -> None:
    """Slurm's `release` lets a held job go, and ours would delete it."""
    if state.stopped and is_waiting(state):
        raise OSError(
            errno.EBUSY,
            f"{state.id} is stopped, and `release` would delete it: `start` lets it run;"
            " to delete it, `kill` it first",
        )

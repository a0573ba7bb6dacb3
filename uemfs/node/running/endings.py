"""The endings that a daemon gives to members whose shepherds gave none."""

import errno
from contextlib import suppress
from signal import SIGKILL, SIGTERM

from uemfs.model.outcome import LOST, NOT_RUNNABLE, SIGNALLED, TIMED_OUT, Outcome
from uemfs.model.usage import UNMEASURED, Usage
from uemfs.node.running.files import MemberFiles
from uemfs.node.shepherd.record import Ending

_UNSTARTED = 0.0, 0, 0, 0, UNMEASURED, False
KILLED_UNSTARTED: Ending = "killed", SIGNALLED + SIGTERM, "killed on request", 0, *_UNSTARTED


def outcome(ending: Ending) -> Outcome:
    return Outcome(*ending[:-2], Usage(*ending[-2]))  # type: ignore[arg-type]


def refused(error: OSError) -> Ending:
    if error.errno == errno.ETIME:  # while it waited for staged files
        return "timeout", TIMED_OUT, str(error.strerror), 0, *_UNSTARTED
    cause = "the node's disk is full" if error.errno == errno.ENOSPC else error.strerror
    reason = f"cannot set up the job: {cause}"
    return "failed", NOT_RUNNABLE, reason, error.errno or 0, *_UNSTARTED


def unreadable(files: MemberFiles, error: OSError) -> Ending:
    if error.errno == errno.ENOSPC:
        return refused(error)
    return _untended(
        files, "lost", LOST, f"its record on the node cannot be read: {error.strerror}"
    )


def orphaned(files: MemberFiles) -> Ending:
    return _untended(files, "lost", LOST, "its shepherd process died, or its machine restarted")


def overdue(files: MemberFiles, killed: bool) -> Ending:
    silence = "and its shepherd process did not respond"
    if killed:
        return _untended(files, "killed", SIGNALLED + SIGKILL, f"killed on request, {silence}")
    return _untended(files, "timeout", TIMED_OUT, f"it ran past its time limit, {silence}")


def _untended(files: MemberFiles, state: str, status: int, reason: str) -> Ending:
    """What the shepherd recorded before it went, or else this, with processes left to kill."""
    with suppress(OSError):
        if ending := files.load().ending:
            return ending
    return state, status, reason, 0, 0.0, 0, files.size(0), files.size(1), UNMEASURED, True

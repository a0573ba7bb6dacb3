"""A member's exit as an `Outcome`, and the exits that a daemon records when no shepherd does."""

import errno
from contextlib import suppress
from signal import SIGKILL, SIGTERM
from typing import cast

from uemfs.model.outcome import LOST, NOT_RUNNABLE, SIGNALLED, TIMED_OUT, Ending, Outcome
from uemfs.model.usage import Usage
from uemfs.node.running.files import MemberFiles
from uemfs.node.shepherd.record import ExitRecord


def outcome(ended: ExitRecord) -> Outcome:
    head = cast(Ending, ended.state), ended.status, ended.reason, ended.errno
    figures = ended.cpu_seconds, ended.max_rss, ended.stdout_size, ended.stderr_size
    return Outcome(*head, *figures, Usage(*ended.usage))


def killed_before_start() -> ExitRecord:
    return ExitRecord("killed", SIGNALLED + SIGTERM, "killed on request")


def refused(error: OSError) -> ExitRecord:
    if error.errno == errno.ETIME:  # while it waited for staged files
        return ExitRecord("timeout", TIMED_OUT, str(error.strerror))
    cause = "the node's disk is full" if error.errno == errno.ENOSPC else error.strerror
    return ExitRecord("failed", NOT_RUNNABLE, f"cannot set up the job: {cause}", error.errno or 0)


def unreadable(files: MemberFiles, error: OSError) -> ExitRecord:
    if error.errno == errno.ENOSPC:
        return refused(error)
    reason = f"its record on the node cannot be read: {error.strerror}"
    return _recorded_or(files, "lost", LOST, reason)


def orphaned(files: MemberFiles) -> ExitRecord:
    return _recorded_or(files, "lost", LOST, "its shepherd process died, or its machine restarted")


def overdue(files: MemberFiles, killed: bool) -> ExitRecord:
    silence = "and its shepherd process did not respond"
    if killed:
        return _recorded_or(files, "killed", SIGNALLED + SIGKILL, f"killed on request, {silence}")
    return _recorded_or(files, "timeout", TIMED_OUT, f"it ran past its time limit, {silence}")


def _recorded_or(files: MemberFiles, state: str, status: int, reason: str) -> ExitRecord:
    """What the shepherd recorded before it went, or else this, with processes left to kill."""
    with suppress(OSError):
        if recorded := files.load().exit:
            return recorded
    ended = ExitRecord(state, status, reason)
    ended.stdout_size, ended.stderr_size, ended.has_survivors = files.size(0), files.size(1), True
    return ended

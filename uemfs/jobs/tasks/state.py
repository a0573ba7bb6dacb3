"""How far a task list has come. These are stored, so a new field needs a default."""

import errno
from typing import NamedTuple

import msgspec

from uemfs.peer.messages.node import Member, Stream

Tries = dict[int, int]  # tasks, each with how often it has failed or been lost


class ListDamaged(OSError):
    """A list cannot go on. Any other error, such as a full disk, may be temporary."""

    def __init__(self, cause: str) -> None:
        super().__init__(errno.EIO, cause)


class WorkerState(msgspec.Struct):
    """The member that runs tasks on one node, in one attempt of the job."""

    number: int
    member: Member
    slots: int = 0  # none until it is ready
    assigned: Tries = msgspec.field(default={}, name="drawn")  # stored under its older name
    fed: int = 0  # bytes of input that it is known to have
    unfed: bytes = b""
    heard: int = 0  # bytes of its reports that have been recorded
    stdout_end: int = 0
    stderr_end: int = 0
    pace_s: float = 0.0  # how long its recent tasks took
    recalling: bool = False
    leaving: bool = False  # it gets no more tasks
    dismissed: bool = False  # its input is ended too, so that it ends and its node is freed
    closed: bool = False

    def end_of(self, stream: Stream) -> int:
        return self.stdout_end if stream == "stdout" else self.stderr_end

    @property
    def idle(self) -> int:
        return max(self.slots - len(self.assigned), 0)

    @property
    def surplus(self) -> int:
        return max(len(self.assigned) - self.slots, 0)


class ListProgress(msgspec.Struct):
    total: int = 0  # tasks so far
    lines: int = 0
    tail: bytes = b""  # an unfinished command
    joins_lines: bool = False  # lists stored without it counted a continued line as a task
    ended: bool = False  # no more will be written
    fault: str = ""  # why the list is not all that its writer meant
    fresh: int = 0  # the first task that has never been assigned
    again: Tries = {}  # tasks to be assigned once more
    done: int = 0
    failed: int = 0
    first_failure: str = ""
    remarked: int = 0  # tasks that succeeded, and yet have a reason
    first_remark: str = ""
    loss: str = ""  # the first worker that was lost or failed, and why
    sizes: dict[str, int] = {}  # of each text and each merged stream
    failures_listed: int = 0  # the text `failed` covers the tasks before this one
    # After `requeue`, a result is void, and its task is to run again, if it came from one of the
    # first so many workers. Thus it costs the same however long the list is.
    reruns: int = 0  # of the job's, that have been applied here
    void_before: int = 0
    failures_void_before: int = 0
    void: int = 0  # how many such results are left
    next_void: int = 0  # no earlier task has one

    @property
    def unassigned(self) -> int:
        return self.total - self.fresh + len(self.again) + self.void

    @property
    def has_succeeded(self) -> bool:
        return self.ended and self.done == self.total

    def is_void(self, result: "TaskResult") -> bool:
        return result.worker < (self.failures_void_before if result.status else self.void_before)

    @property
    def is_settled(self) -> bool:
        return self.ended and self.done + self.failed == self.total

    @property
    def failure(self) -> str:
        """Why the list has not succeeded, if it cannot."""
        failed = f"{self.failed} of {self.total} tasks failed, first {self.first_failure}"
        return "; ".join(filter(None, (failed if self.failed else "", self.fault)))

    @property
    def remark(self) -> str:
        """What else its user should know."""
        others = f" (and {self.remarked - 1} more)" if self.remarked > 1 else ""
        loss = "" if self.loss.partition(": ")[2] in self.first_failure else self.loss
        return "; ".join(filter(None, (loss, self.first_remark + others)))


class TaskResult(NamedTuple):
    task: int
    status: int
    tries: int
    worker: int
    started: float = 0.0
    seconds: float = 0.0
    stdout_start: int = 0  # in the worker's spool
    stdout_size: int = 0
    stderr_start: int = 0
    stderr_size: int = 0
    cpu_seconds: float = 0.0
    mem_peak: int = 0

    def span_of(self, stream: Stream) -> tuple[int, int]:
        if stream == "stdout":
            return self.stdout_start, self.stdout_size
        return self.stderr_start, self.stderr_size

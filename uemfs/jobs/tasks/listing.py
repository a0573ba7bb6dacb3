"""A job's task list, as its driver and the readers and writers of its files meet it."""

import asyncio
import contextlib
import errno

from uemfs.jobs.job import Job
from uemfs.jobs.settings import require_no_command
from uemfs.jobs.tasks.foreman import Foreman
from uemfs.jobs.tasks.ledger import Ledger
from uemfs.jobs.tasks.store import Store
from uemfs.model import events
from uemfs.peer.concurrency import Changes

_REST_AFTER_S = 2.0  # a list that does not run keeps its database open no longer


class TaskList:
    """Every job has one, which costs nothing until the job is made a list."""

    def __init__(self, job: Job) -> None:
        self.job, self._state = job, job.state
        self._ledger: Ledger | None = None
        self._foreman: Foreman | None = None
        self._working: asyncio.Task[None] | None = None
        self._resting: asyncio.TimerHandle | None = None
        self.changes = Changes()
        self.dropped: dict[str, int] = {}  # how much of each stream nodes were told to drop

    @property
    def ledger(self) -> Ledger:
        if self.job.is_erased:
            raise OSError(errno.ENOENT, f"{self.job.id} has been released")
        if self._ledger is None:
            self._ledger = Ledger(self._store())
            self.job.task_counts = self._ledger.counts
        if not self._resting and not self._foreman:
            self._resting = asyncio.get_running_loop().call_later(_REST_AFTER_S, self._rest)
        return self._ledger

    def write(self, data: bytes, apart: bool) -> int:
        job = self.job
        if not self._state.is_list:
            require_no_command(job, "tasks")
            if self._state.settings.stdin not in (None, b"/dev/null"):
                raise OSError(errno.EINVAL, "tasks have no `stdin`; write `< PATH` in each line")
            if self._state.splices or self._state.settings.pty or self._state.settings.mpi:
                raise OSError(
                    errno.EINVAL, "`splice`, `pty` and `mpi` are for a command, not tasks"
                )
            job.record(events.Listed())
        if self._state.outcome or self.ledger.progress.ended:
            raise OSError(
                errno.EPIPE, f"the task list of {job.id} has ended; use >> to keep it open"
            )
        if data:
            try:
                self.ledger.append(data, apart)
            except OSError as error:
                with contextlib.suppress(OSError):
                    self.ledger.find_fault(f"part of its list was refused: {error.strerror}")
                raise
            self._changed()
        return self.ledger.accepted

    def end(self, size: int = 0) -> None:
        """`size` is how much its writer has tried to write."""
        if self._state.is_list and not self._state.outcome and not self.ledger.progress.ended:
            is_short = self.ledger.accepted < size
            self.ledger.end_list("its list is cut short, since a write failed" if is_short else "")
            self._changed()

    def recover(self) -> None:
        if self._state.is_list:
            try:
                self.job.task_counts = self.ledger.counts
            except OSError as error:
                self.job.doom("lost", str(error.strerror), final=True)

    def begin_run(self) -> None:
        state = self._state
        if state.is_list and state.run and not self._working:
            self._working = self.job.tasks.start(self._work())

    async def end_run(self) -> None:
        """Once its members have ended: hear the last of them, and record how the list stands."""
        if self._working:
            await self._working
            self._working = None
        if self._state.is_list and self._ledger:
            ledger = self.ledger
            progress = ledger.progress
            self.job.record(events.Tallied(ledger.counts(), progress.is_settled, progress.failure))

    def close(self) -> None:
        """Wake its readers, and let go of the database."""
        self.changes.notify()
        if self._ledger:
            self._ledger.close()

    def delete(self) -> None:
        self.close()
        if self._state.is_list:
            self._store().delete()

    async def _work(self) -> None:
        assert self._state.run
        try:
            self._foreman = Foreman(self.job, self._state.run, self.ledger, self.changes.notify)
            await self._foreman.work()
        except OSError as error:
            self.job.doom("lost", str(error.strerror), final=True)
        finally:
            self._foreman = None

    def _changed(self) -> None:
        self.changes.notify()
        if self._foreman:
            self._foreman.deal()

    def _rest(self) -> None:
        self._resting = None
        if self._ledger and not self._foreman:
            self._ledger.close()

    def _store(self) -> Store:
        return Store(self.job.house.directory / "tasks" / f"{self.job.id}.db")

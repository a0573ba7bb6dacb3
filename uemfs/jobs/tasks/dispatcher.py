"""Keeping the workers of one attempt supplied with tasks, and recording what they report."""

import asyncio
import contextlib
import errno
import signal
from collections.abc import Callable
from functools import partial

from uemfs.jobs.job import HomeJob
from uemfs.jobs.lifecycle.attempt import members_of
from uemfs.jobs.streams.input import SMALL_BYTES
from uemfs.jobs.tasks import assignment
from uemfs.jobs.tasks.dropping import Dropper
from uemfs.jobs.tasks.ledger import TaskLedger
from uemfs.jobs.tasks.reports import Ran, Report, whole_reports
from uemfs.jobs.tasks.retry import DatabaseRetry
from uemfs.jobs.tasks.state import WorkerState
from uemfs.model.outcome import LOST, SIGNALLED, Outcome
from uemfs.peer import uptime
from uemfs.peer.concurrency import RETRY_S
from uemfs.peer.messages.node import FeedInput, Member, ReadOutput

_READ_BYTES = 128 << 10


class TaskDispatcher:
    """Every step looks only at the ledger, so it can be taken again after a fault or a restart."""

    def __init__(self, job: HomeJob, ledger: TaskLedger, on_change: Callable[[], None]) -> None:
        assert job.state.attempt
        self._job, self._state, self._mesh = job, job.state, job.context.mesh
        self._attempt, self._ledger, self._on_change = job.state.attempt, ledger, on_change
        self._checkpoints = ledger.store.checkpoints
        self._has_input: dict[int, asyncio.Event] = {}
        self._is_due = asyncio.Event()
        self._retry = DatabaseRetry(job)

    async def work(self) -> None:
        """Return when every worker has ended and all its reports are recorded."""
        assigning = self._job.tasks.start(self._keep_assigning())
        try:
            async with asyncio.TaskGroup() as group:
                for member in members_of(self._attempt):
                    group.create_task(self._retry.repeat(partial(self._serve_worker, member)))
                    await asyncio.sleep(0)  # each begins with a transaction
        finally:
            assigning.cancel()
        await self._retry.repeat(self._assign)  # the last result may be one for `failfast`

    def assign_soon(self) -> None:
        """Call it after any change to the ledger. Calls that come together share one pass."""
        self._is_due.set()

    async def _keep_assigning(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            await self._retry.repeat(self._assign)

    async def _assign(self) -> None:
        await self._checkpoints.wait()
        self._ledger.refresh()
        progress = self._ledger.progress
        self._on_change()
        if progress.failed and self._state.settings.failfast and not self._state.abort:
            self._job.abort("failed", f"a task failed: {progress.first_failure}", final=True)
        elif not self._state.abort:
            if progress.is_settled:
                changed = list(self._has_input)
            else:
                changed = self._ledger.assign() + self._dismiss_spare_workers()
            for number in changed:
                if number in self._has_input:
                    self._has_input[number].set()

    @property
    def may_free_nodes(self) -> bool:
        progress = self._ledger.progress
        is_running_out = (progress.ended or progress.shrinks) and not progress.unassigned
        return is_running_out and self._attempt.size > 1 and not self._job.watch.has_inner_jobs

    def _dismiss_spare_workers(self) -> list[int]:
        if not self.may_free_nodes:
            return []
        # Under `retry`, the tasks of a lost node need another to run on.
        keep = 2 if self._state.settings.retry else 1
        workers = list(filter(self._is_read, assignment.spare(self._ledger.in_service(), keep)))
        if workers:
            self._ledger.dismiss(workers)
        return [worker.number for worker in workers]

    def _is_read(self, worker: WorkerState) -> bool:
        """A transient list's reader learns of a node's loss only while that node is the job's."""
        return not self._state.settings.transient or all(
            self._job.part(Dropper, stream).has_dropped(worker) for stream in ("stdout", "stderr")
        )

    async def _serve_worker(self, member: Member) -> None:
        self._ledger.refresh()
        number = self._ledger.register(member)
        if not self._ledger.workers[number].closed:
            await self._serve_until_ended(number, member)
        self.assign_soon()

    async def _serve_until_ended(self, number: int, member: Member) -> None:
        self._has_input[number] = asyncio.Event()
        feeding = self._job.tasks.start(self._feed(number, member))
        try:
            self.assign_soon()
            has_read_all = await self._read_reports(number, member)
        finally:
            feeding.cancel()
        await self._job.changes.until(lambda: member.rank in self._attempt.outcomes)
        outcome = self._attempt.outcomes[member.rank]
        broke = outcome.state == "failed" and outcome.exit != SIGNALLED + signal.SIGTERM
        is_lost = broke or outcome.state == "lost" or not has_read_all
        is_lost = is_lost and not self._is_preempted
        reason = outcome.reason if is_lost or outcome.state == "failed" else ""
        self._ledger.retire(number, is_lost, self._retries(member), reason)

    async def _read_reports(self, number: int, member: Member) -> bool:
        """Whether its reports were read to their end."""
        rest, heard_at = b"", uptime.now()
        while True:
            offset = self._ledger.workers[number].heard + len(rest)
            request = ReadOutput(member, "reports", offset, _READ_BYTES, follow=True)
            try:
                data = (await self._mesh.call(member.node, request, self._job.owner)).data
            except OSError as error:
                outcome = self._attempt.outcomes.get(member.rank)
                is_late = uptime.now() - heard_at > self._job.context.times.lost_after_s
                is_gone = error.errno != errno.EHOSTDOWN
                if outcome and (is_gone or is_late or outcome.state == "lost"):
                    return False
                heard_at = heard_at if outcome else uptime.now()
                await self._job.changes.next(RETRY_S)
                continue
            if not data:
                return True
            reports, size = whole_reports(rest + data)
            rest, heard_at = (rest + data)[size:], uptime.now()
            await self._record(number, member, reports, size)

    async def _record(self, number: int, member: Member, reports: list[Report], size: int) -> None:
        if any(isinstance(it, Ran) and it.interrupted for it in reports):
            # Whether those count depends on why the worker is being ended.
            await self._job.changes.until(
                lambda: self._state.abort or member.rank in self._attempt.outcomes
            )
        await self._checkpoints.wait()
        self._ledger.record_reports(
            number, reports, size, self._retries(member), self._is_preempted
        )
        self.assign_soon()

    @property
    def _is_preempted(self) -> bool:
        """This includes a node that has gone or failed, if the job will run again on others."""
        abort = self._state.abort
        if abort and abort.state in ("lost", "failed"):
            return self._state.may_retry(Outcome(abort.state, LOST, abort.reason))
        return abort is not None and abort.preempted

    def _retries(self, member: Member) -> int:
        """Zero once the job is ending, so that the last try of each task counts as its result."""
        outcome = self._attempt.outcomes.get(member.rank)
        is_ending = self._state.abort or (outcome and outcome.state == "timeout")
        return 0 if is_ending else self._state.settings.retry

    async def _feed(self, number: int, member: Member) -> None:
        ledger, has_input = self._ledger, self._has_input[number]
        while True:
            worker = ledger.workers[number]
            end = ledger.progress.is_settled or worker.dismissed
            if not (worker.unfed or end):
                has_input.clear()
                await has_input.wait()
                continue
            call = self._mesh.call if len(worker.unfed) <= SMALL_BYTES else self._mesh.call_directly
            feed = FeedInput(member, worker.fed, worker.unfed, end)
            with contextlib.suppress(OSError):  # if the worker has gone, this is soon cancelled
                ledger.note_fed(number, await call(member.node, feed, self._job.owner))
                if end:
                    return
                continue
            await asyncio.sleep(RETRY_S)

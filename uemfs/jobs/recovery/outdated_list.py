"""An attempt of a task list whose workers have been sent more than its stored ledger shows.

Any task may be with any worker. So they are sent no more, and what they report is recorded until
they have ended. Only then is it known which tasks are left for another attempt.
"""

import asyncio
import errno
from contextlib import suppress
from itertools import groupby

from uemfs.jobs.job import HomeJob
from uemfs.jobs.lifecycle.attempt import members_of
from uemfs.jobs.tasks.ledger import TaskLedger
from uemfs.jobs.tasks.reports import Ran, whole_reports
from uemfs.jobs.tasks.task_list import TaskList
from uemfs.model.attempt import Attempt
from uemfs.peer.concurrency import RETRY_S
from uemfs.peer.messages.node import FeedInput, ReadOutput

READ_BYTES = 32 << 10

_CAUSE = "its home was started from an older copy of its state"


async def collect_results(job: HomeJob, attempt: Attempt) -> None:
    tasks = job.part(TaskList)
    ledger = tasks.ledger
    numbers = map(ledger.register, members_of(attempt))
    running = [it for it in numbers if not ledger.workers[it].closed]
    for worker in ledger.workers:
        ledger.progress.again |= worker.assigned
        worker.assigned, worker.unfed = {}, b""
    with ledger.store.transaction():
        ledger.store.save(ledger.progress, ledger.workers)
    readers = [job.tasks.start(_read_reports(job, attempt, tasks, it)) for it in running]
    try:
        await asyncio.gather(*readers)
    finally:
        for reader in readers:
            reader.cancel()
    await job.changes.until(lambda: attempt.is_over)
    was_killed = any(it.state in ("killed", "timeout") for it in attempt.outcomes.values())
    if not ledger.progress.is_settled and not was_killed:
        job.abort("lost", _CAUSE, preempted=True)


async def _read_reports(job: HomeJob, attempt: Attempt, tasks: TaskList, number: int) -> None:
    mesh, member = job.context.mesh, tasks.ledger.workers[number].member
    rest, has_input = b"", True
    while True:
        try:
            if has_input:
                with suppress(BrokenPipeError):  # it has ended
                    fed = await mesh.call(member.node, FeedInput(member, 0, b"", False), job.owner)
                    await mesh.call(member.node, FeedInput(member, fed, b"", True), job.owner)
                has_input = False
            offset = tasks.ledger.workers[number].heard + len(rest)
            request = ReadOutput(member, "reports", offset, READ_BYTES, follow=True)
            data = (await mesh.call(member.node, request, job.owner)).data
        except OSError as error:
            outcome = attempt.outcomes.get(member.rank)
            if outcome and (outcome.state == "lost" or error.errno != errno.EHOSTDOWN):
                has_read_all = False
                break
            await job.changes.next(RETRY_S)
            continue
        if has_read_all := not data:
            break
        rest = _record(tasks.ledger, number, rest + data, job.state.settings.retry)
        tasks.changes.notify()
    await job.changes.until(lambda: member.rank in attempt.outcomes)
    if not has_read_all or attempt.outcomes[member.rank].state in ("lost", "failed"):
        job.abort("lost", f"{_CAUSE}, and which tasks have run on {member.node} is unknown", True)
    tasks.ledger.retire(number, False, 0)


def _record(ledger: TaskLedger, number: int, data: bytes, retries: int) -> bytes:
    """Returns the unfinished line at the end. Successes, the usual case, are recorded together."""
    *lines, rest = data.split(b"\n")
    for is_plain, group in groupby(lines, lambda line: _is_plain(ledger, line)):
        for batch in [list(group)] if is_plain else ([line] for line in group):
            reports, size = whole_reports(b"\n".join(batch) + b"\n")
            finished = [it for it in reports if isinstance(it, Ran)]
            has_unlisted = any(it.task >= ledger.progress.total for it in finished)
            if has_unlisted and not ledger.progress.ended:
                ledger.end_list(f"{_CAUSE}, which lacks the end of the list")
            for ran in finished:
                if not _assign(ledger, number, ran.task):  # its output is passed over
                    ledger.workers[number].stdout_end += ran.stdout_size
                    ledger.workers[number].stderr_end += ran.stderr_size
            ledger.record_reports(
                number, reports, size, retries, any(it.interrupted for it in finished)
            )
    return rest


def _is_plain(ledger: TaskLedger, line: bytes) -> bool:
    (report,), progress = whole_reports(line + b"\n")[0], ledger.progress
    if not isinstance(report, Ran) or report.status or report.interrupted:
        return False
    return report.task in progress.again or progress.fresh <= report.task < progress.total


def _assign(ledger: TaskLedger, number: int, task: int) -> bool:
    """Assign a task to the worker that has run it. False if it has its result, or is not listed."""
    progress = ledger.progress
    if progress.fresh <= task < progress.total:
        progress.again |= dict.fromkeys(range(progress.fresh, task + 1), 0)
        progress.fresh = task + 1
    if task not in progress.again:
        return False
    ledger.workers[number].assigned[task] = progress.again.pop(task)
    return True

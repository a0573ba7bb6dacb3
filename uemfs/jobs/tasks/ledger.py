"""The record of one task list. Each change is stored whole before it shows, or not at all.

A task is stored as assigned before its worker is sent it, so it starts at most once unless it is
put back here.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator

from uemfs.jobs.tasks import assignment
from uemfs.jobs.tasks.reports import Ran, Ready, Recalled, Report, Returned
from uemfs.jobs.tasks.state import TaskResult, WorkerState
from uemfs.jobs.tasks.store import Closer, TaskStore
from uemfs.model import tasklist
from uemfs.model.outcome import LOST
from uemfs.peer.messages.home import Piece
from uemfs.peer.messages.node import Member, Stream

CUT_SHORT = (
    "the last line of the task list had no newline, or asked for a next line, so it may be cut"
    " short and was not run; end the command, and the line"
)
PIECE_BYTES = 256 << 10  # a reader holds a piece in memory
MAX_REPEATED = 10_000  # failures of a running list at once; each change stores them all

_MAX_UNFED_BYTES = 1 << 19
_PACE_WEIGHT = 0.2  # of the latest task


class TaskLedger:
    def __init__(self, store: TaskStore) -> None:
        self.store = store
        self.progress, self.workers = self.store.load()
        self._block: tuple[int, list[bytes]] = (0, [])
        self.has_new_gaps = True  # output that is in no piece, since its task will run again
        self._numbers = {worker.member: worker.number for worker in self.workers}
        self._is_stale = False  # a change failed, and what is stored could not be read

    def close(self, closer: Closer | None = None) -> None:
        """Give up memory and descriptors until the next use."""
        self.store.close(closer)
        self._block = (0, [])

    def size(self, name: str) -> int:
        return self.progress.sizes.get(name, 0)

    @property
    def accepted(self) -> int:
        """The bytes of the list, with any unfinished line."""
        return self.size("tasks") + len(self.progress.tail)

    def counts(self) -> dict[str, int]:
        progress = self.progress
        running = sum(len(worker.assigned) - worker.surplus for worker in self.workers)
        waiting = progress.total - progress.done - progress.failed - running
        return {
            "tasks": progress.total,
            "tasks_waiting": waiting,
            "tasks_running": running,
            "tasks_done": progress.done,
            "tasks_failed": progress.failed,
        }

    def command(self, task: int) -> bytes:
        first, commands = self._block_of(task)
        return commands[task - first]

    def pieces(self, stream: Stream, offset: int) -> list[Piece]:
        return [
            Piece(self.workers[worker].member, start, start + size, position, size)
            for position, size, worker, start in self.store.pieces(stream, offset)
        ]

    def append(self, data: bytes, apart: bool = False) -> None:
        """Add to the list; `apart` is as in WriteTasks. Refused text changes nothing."""
        text = data if apart else self.progress.tail + data
        tasklist.check(text, self.progress.lines)
        if self.size("tasks") + len(text) > tasklist.MAX_LIST_BYTES:
            raise OSError(
                errno.E2BIG, f"a task list may have {tasklist.MAX_LIST_BYTES} bytes; split this one"
            )
        progress = self.progress
        with self._change():
            blocks, tail = tasklist.cut_into_blocks(text, progress.joins_lines)
            if not apart:
                progress.tail = tail
            elif tasklist.commands_in(tail):
                progress.fault = progress.fault or CUT_SHORT
            for block in blocks:
                count = tasklist.count_commands(block, progress.joins_lines)
                self._add_text("tasks", block, progress.total if count else None)
                progress.total += count
                progress.lines += block.count(b"\n")

    def record_fault(self, fault: str) -> None:
        with self._change():
            self.progress.fault = self.progress.fault or fault

    def end_list(self, fault: str = "") -> None:
        progress = self.progress
        with self._change():
            progress.ended, progress.fault = True, progress.fault or fault
            if tasklist.commands_in(progress.tail):
                progress.fault = progress.fault or CUT_SHORT
            self._add_text("tasks", progress.tail)
            progress.tail = b""

    def register(self, member: Member) -> int:
        """The number of that member's worker."""
        if member not in self._numbers:
            worker = WorkerState(len(self.workers), member)
            with self._change(worker):
                self.workers.append(worker)
            self._numbers[member] = worker.number
        return self._numbers[member]

    def refresh(self) -> None:
        """Undo what is left of a change that failed."""
        if self._is_stale:
            self.progress, self.workers = self.store.load()
            self._is_stale = False

    def assign(self) -> list[int]:
        """Add to the workers' unfed input. Returns those that have more."""
        workers = self.in_service()
        if not workers:
            return []
        fed = self._for_each(
            self._assign_to, workers, assignment.shares(workers, self.progress.unassigned)
        )
        if not self.progress.unassigned:  # at once: no report may come until the next tasks end
            fed += self._for_each(self._recall, workers, assignment.recalls(workers))
        return fed

    def in_service(self) -> list[WorkerState]:
        return [it for it in self.workers if not (it.closed or it.leaving or it.dismissed)]

    def leaving(self) -> list[WorkerState]:
        return [it for it in self.workers if it.leaving and not (it.closed or it.dismissed)]

    def withdraw(self, workers: list[WorkerState]) -> None:
        """Give them no more tasks, and take back those that they have not started."""
        with self._change(*workers):
            for worker in workers:
                worker.leaving = True
                if worker.assigned:
                    self._recall(worker, len(worker.assigned))

    def dismiss(self, workers: list[WorkerState]) -> None:
        with self._change(*workers):
            for worker in workers:
                worker.dismissed = True

    def worker_of(self, task: int) -> WorkerState | None:
        return next((it for it in self.workers if task in it.assigned), None)

    def _for_each(
        self, act: Callable[[WorkerState, int], None], workers: list[WorkerState], counts: list[int]
    ) -> list[int]:
        changed = [(worker, count) for worker, count in zip(workers, counts, strict=True) if count]
        if changed:
            with self._change(*(worker for worker, _ in changed)):
                for worker, count in changed:
                    act(worker, count)
        return [worker.number for worker, _ in changed]

    def note_fed(self, number: int, taken: int) -> None:
        """This need not be stored: input may be sent twice."""
        worker = self.workers[number]
        worker.fed, worker.unfed = taken, worker.unfed[taken - worker.fed :]

    def record_reports(
        self, number: int, reports: list[Report], size: int, retries: int, preempted: bool
    ) -> None:
        """Record the reports in the next `size` bytes from a worker."""
        worker, again, results = self.workers[number], self.progress.again, []
        reasons: dict[int, str] = {}
        with self._change(worker):
            worker.heard += size
            for report in reports:
                match report:
                    case Ran(task, status) if task in worker.assigned:
                        result = self._result_of(worker, report)
                        if preempted and (status or report.interrupted):
                            again[task] = result.tries - 1
                        elif status and result.tries <= retries:
                            again[task], self.has_new_gaps = result.tries, True
                        else:
                            results.append(result)
                            if report.reason:
                                reasons[task] = report.reason
                    case Returned(task) if task in worker.assigned:
                        again[task] = worker.assigned.pop(task)
                    case Recalled():
                        worker.recalling = False
                    case Ready(slots):
                        worker.slots = slots
            self._add_results(worker, results, reasons)

    def retire(self, number: int, lost: bool, retries: int, reason: str = "") -> None:
        """A worker has ended. If it was `lost`, any task that it still held may have started."""
        worker, results = self.workers[number], []
        with self._change(worker):
            if reason:
                self.progress.loss = self.progress.loss or f"on {worker.member.node}: {reason}"
            for task, tries in sorted(worker.assigned.items()):
                if lost and tries >= retries:
                    results.append(TaskResult(task, LOST, tries + 1, number))
                else:
                    self.progress.again[task] = tries + lost
            worker.assigned, worker.unfed, worker.closed = {}, b"", True
            self._add_results(worker, results, {it.task: reason for it in results if reason})

    def result(self, task: int) -> TaskResult | None:
        result = self.store.result(task)
        return None if result and self.progress.is_void(result) else result

    def rerun(self, only_failed: bool) -> None:
        """The job has been requeued after its end, so no worker is left."""
        progress = self.progress
        with self._change():
            progress.reruns, progress.next_void = progress.reruns + 1, 0
            progress.void += progress.failed
            progress.failures_void_before = len(self.workers)
            if not only_failed:
                progress.void, progress.void_before = (
                    progress.void + progress.done,
                    len(self.workers),
                )
                progress.done, progress.remarked, progress.first_remark = 0, 0, ""
            progress.failed, progress.first_failure, progress.loss = 0, "", ""
            progress.again = dict.fromkeys(progress.again, 0)
            progress.failures_listed = progress.sizes["failed"] = 0
            self.store.delete_text("failed")

    def repeat_failures(self) -> None:
        """Put them back while the list goes on."""
        progress = self.progress
        if progress.failed > MAX_REPEATED:
            fault = f"more than {MAX_REPEATED} tasks have failed"
            raise OSError(errno.E2BIG, f"{fault}; `kill` the list first, or wait for its end")
        with self._change():
            tasks = self.store.failures(progress.failures_void_before)
            self.store.delete_results(tasks)
            progress.again |= dict.fromkeys(tasks, 0)
            progress.failed, progress.first_failure = 0, ""

    def list_failures(self) -> bool:
        """Once no task can run, write some more of `failed`. Returns whether it is complete."""
        progress = self.progress
        if progress.total in (progress.failures_listed, progress.done):
            return True
        with self._change():
            first, commands = self._block_of(progress.failures_listed)
            progress.failures_listed = first + len(commands)
            good = self.store.successes(first, progress.failures_listed, progress.void_before)
            bad = (line for task, line in enumerate(commands, first) if task not in good)
            self._add_text("failed", b"".join(line + b"\n" for line in bad))
        return False

    def _assign_to(self, worker: WorkerState, count: int) -> None:
        progress, unfed = self.progress, bytearray(worker.unfed)
        if progress.void and (lacking := count - len(progress.again)) > 0:
            self._take_void(lacking)
        repeats = sorted(progress.again)[:count]
        for task in (*repeats, *range(progress.fresh, progress.fresh + count - len(repeats))):
            if len(unfed) > _MAX_UNFED_BYTES:
                break
            unfed += b"%d %s\n" % (task, self.command(task))
            worker.assigned[task] = progress.again.pop(task, 0)
            progress.fresh = max(progress.fresh, task + 1)
        worker.unfed = bytes(unfed)

    def _take_void(self, count: int) -> None:
        progress = self.progress
        tasks = self.store.void(progress, count)
        self.store.delete_results(tasks)
        progress.again |= dict.fromkeys(tasks, 0)
        progress.void, progress.next_void = progress.void - len(tasks), tasks[-1] + 1

    def _recall(self, worker: WorkerState, count: int) -> None:
        worker.unfed += b"recall %d\n" % count
        worker.recalling = True

    def _result_of(self, worker: WorkerState, ran: Ran) -> TaskResult:
        stdout, stderr = (worker.stdout_end, ran.stdout_size), (worker.stderr_end, ran.stderr_size)
        worker.stdout_end, worker.stderr_end = sum(stdout), sum(stderr)
        worker.pace_s += (ran.seconds - worker.pace_s) * (_PACE_WEIGHT if worker.pace_s else 1)
        tries, times = worker.assigned.pop(ran.task) + 1, (ran.started, ran.seconds)
        figures = *times, *stdout, *stderr, ran.cpu_seconds, ran.mem_peak
        return TaskResult(ran.task, ran.status, tries, worker.number, *figures)

    def _add_results(
        self, worker: WorkerState, results: list[TaskResult], reasons: dict[int, str]
    ) -> None:
        progress, node = self.progress, worker.member.node
        failures = [it for it in results if it.status]
        progress.done += len(results) - len(failures)
        progress.failed += len(failures)
        if failures and not progress.first_failure:
            task, status = failures[0][:2]
            why = f": {reasons[task]}" if task in reasons else ""
            progress.first_failure = f"task {task} on {node} with status {status}{why}"
        for task in (it.task for it in results if it.task in reasons and not it.status):
            progress.remarked += 1
            remark = f"task {task} on {node}: {reasons[task]}"
            progress.first_remark = progress.first_remark or remark
        self.store.add_reasons(reasons)
        self.store.add_results(results)
        plain = (f"{it.task} {it.status} {it.seconds:.3f} {node}\n" for it in results)
        self._add_text("results", "".join(plain).encode())
        details = (
            f"{it.task} {it.status} {it.started:.6f} {it.seconds:.6f}"
            f" {it.stdout_size} {it.stderr_size}\n"
            for it in results
        )
        self._add_text("details", "".join(details).encode())
        self._merge("stdout", worker, results)
        self._merge("stderr", worker, results)

    def _merge(self, stream: Stream, worker: WorkerState, results: list[TaskResult]) -> None:
        joined: list[tuple[int, int]] = []
        for start, size in (it.span_of(stream) for it in results):
            if joined and sum(joined[-1]) == start:
                joined[-1] = joined[-1][0], joined[-1][1] + size
            elif size:
                joined.append((start, size))
        for start, size in joined:
            for at in range(0, size, PIECE_BYTES):
                position, count = self.size(stream) + at, min(PIECE_BYTES, size - at)
                self.store.add_piece(stream, position, count, worker.number, start + at)
            self.progress.sizes[stream] = self.size(stream) + size

    def _add_text(self, name: str, data: bytes, first: int | None = None) -> None:
        if data:
            self.store.add_text(name, self.size(name), data, first)
            self.progress.sizes[name] = self.size(name) + len(data)

    def _block_of(self, task: int) -> tuple[int, list[bytes]]:
        if not 0 <= task - self._block[0] < len(self._block[1]):
            first, data = self.store.block_of(task)
            self._block = first, tasklist.commands_in(data, self.progress.joins_lines)
        return self._block

    @contextlib.contextmanager
    def _change(self, *workers: WorkerState) -> Iterator[None]:
        if self._is_stale:
            self.refresh()
            raise OSError(errno.EAGAIN, "the task list had to be read again; repeat the request")
        has_begun = False
        try:
            with self.store.transaction():
                has_begun = True
                yield
                self.store.save(self.progress, workers)
        except Exception:
            self._is_stale = has_begun
            with contextlib.suppress(OSError):
                self.refresh()
            raise

"""What the files of a task list hold."""

import asyncio
import errno
from collections.abc import Callable

from uemfs.jobs.tasks.ledger import PIECE_BYTES
from uemfs.jobs.tasks.task_list import TaskList
from uemfs.model.describe import text_of
from uemfs.model.units import format_number
from uemfs.peer.messages.home import GetPieces, Piece, Pieces
from uemfs.peer.messages.node import Chunk, Member, Stream
from uemfs.peer.messages.tasks import ReadTasks

_MAX_READ_BYTES = 1 << 20
_MAX_PIECES = 16
_LOOK_AGAIN_S = 0.25  # how often a running task's reader is sent back to its node


async def read_text(tasks: TaskList, request: ReadTasks) -> Chunk:
    job, name, offset = tasks.job, request.name, request.offset
    state, count = job.state, min(request.count, _MAX_READ_BYTES)
    if request.follow:
        await job.changes.until(lambda: state.has_command or state.outcome or job.is_erased)
    if not state.is_list:
        return Chunk(b"", 0)
    if request.follow:
        await _until(tasks, lambda: tasks.ledger.size(name) > offset)
    while name == "failed" and state.outcome and not tasks.ledger.list_failures():
        await asyncio.sleep(0)
    ledger = tasks.ledger
    size, tail = ledger.size(name), ledger.progress.tail if name == "tasks" else b""
    data = ledger.store.text(name, offset, count) if offset < size else tail[offset - size :]
    return Chunk(data[:count], size + len(tail))


def check_task(tasks: TaskList, task: int) -> None:
    if not tasks.job.state.is_list or not 0 <= task < tasks.ledger.progress.total:
        raise OSError(errno.ENOENT, f"{tasks.job.id} has no task {task}; indexes count from 0")


def task_info(tasks: TaskList, task: int) -> dict[str, str]:
    ledger, job = tasks.ledger, tasks.job
    info = {"kind": "task", "job": job.id, "index": str(task)}
    info |= {"state": "skipped" if job.state.outcome else "waiting"}
    info |= {"command": text_of(ledger.command(task))}
    info |= dict.fromkeys(("nodes", "attempt", "started", "ended", "exit", "reason"), "")
    info |= dict.fromkeys(("cpu_seconds", "mem_peak"), "")
    if result := ledger.result(task):
        info["state"], info["exit"] = "failed" if result.status else "done", str(result.status)
        info["nodes"] = ledger.workers[result.worker].member.node
        info["attempt"] = str(result.tries)
        info["reason"] = ledger.store.reason(task)
        if result.started:
            info["started"] = format_number(result.started)
            info["ended"] = format_number(result.started + result.seconds)
        if result.mem_peak:
            info["cpu_seconds"] = format_number(result.cpu_seconds)
            info["mem_peak"] = str(result.mem_peak)
    for worker in ledger.workers:
        if task in worker.assigned and task in list(worker.assigned)[: worker.slots]:
            info |= {"state": "running", "nodes": worker.member.node}
            info["attempt"] = str(worker.assigned[task] + 1)
    return info


async def pieces(tasks: TaskList, request: GetPieces) -> Pieces:
    task, stream, offset = request.part.task, request.stream, request.offset
    if task is not None:
        if request.or_running and (member := await _running_on(tasks, task, request)):
            return Pieces([], 0, running=member)
        if request.follow:
            await _until(tasks, lambda: tasks.ledger.result(task))
        found, size = _pieces_of_task(tasks, task, stream, offset or 0)
    else:
        if request.follow and offset is not None:
            tasks.drop(stream, offset)
            await _until(tasks, lambda: tasks.ledger.size(stream) > offset)
        found, size = tasks.ledger.pieces(stream, offset or 0), tasks.ledger.size(stream)
    return Pieces([] if offset is None else found, size, tasks.job.state.lost_nodes)


async def _running_on(tasks: TaskList, task: int, request: GetPieces) -> Member | None:
    """Who holds the output so far. A follower gets only that of a run which is the task's last."""
    state = tasks.job.state
    if getattr(state.settings, request.stream) or (request.follow and state.may_run_again):
        return None
    if request.follow:
        await _until(tasks, lambda: tasks.ledger.worker_of(task) or tasks.ledger.result(task))
        await tasks.changes.until(lambda: not tasks.ledger.worker_of(task), _LOOK_AGAIN_S)
    worker = tasks.ledger.worker_of(task)
    return worker.member if worker and not state.outcome else None


def _pieces_of_task(
    tasks: TaskList, task: int, stream: Stream, offset: int
) -> tuple[list[Piece], int]:
    result = tasks.ledger.result(task)
    if result is None:
        return [], 0
    member, (start, size) = tasks.ledger.workers[result.worker].member, result.span_of(stream)
    sizes = {
        at: min(PIECE_BYTES, size - at) for at in range(offset, size, PIECE_BYTES)[:_MAX_PIECES]
    }
    return [Piece(member, start + at, start + at + n, at, n) for at, n in sizes.items()], size


async def _until(tasks: TaskList, condition: Callable[[], object]) -> None:
    await tasks.changes.until(lambda: tasks.job.state.outcome or condition())

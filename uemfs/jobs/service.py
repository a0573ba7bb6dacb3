"""Answering, for any server's tree, about the jobs whose home this is."""

import errno

from msgspec.structs import replace

from uemfs.export.relay.borrow import borrow
from uemfs.jobs import verbs
from uemfs.jobs.home import Home, Resident
from uemfs.jobs.reports import ReportService
from uemfs.jobs.search import add_standing, find_jobs
from uemfs.jobs.tasks import reading
from uemfs.model.describe import json_line
from uemfs.model.job import JobState
from uemfs.model.names import is_job_id, number_of
from uemfs.model.outcome import Outcome
from uemfs.peer.mesh import Origin
from uemfs.peer.messages import home as messages
from uemfs.peer.messages.home import JobBrief, JobPart, Pieces
from uemfs.peer.messages.node import Chunk, Member
from uemfs.peer.messages.search import FindJobs, Page
from uemfs.peer.messages.tasks import EndTasks, ReadTasks, WriteTasks

EVENTS_BYTES = 1 << 20  # in one answer


class JobService:
    def __init__(self, home: Home) -> None:
        self._home = home
        mesh = home.context.mesh
        self._checkpoints = home.context.store.database.checkpoints
        mesh.serve(messages.Describe, self._describe)
        mesh.serve(messages.HadSucceeded, self._had_succeeded)
        mesh.serve(messages.GetInfo, self._info)
        mesh.serve(messages.CommandJob, self._command)
        mesh.serve(messages.GetPieces, self._pieces)
        mesh.serve(messages.GetEvents, self._events)
        mesh.serve(messages.WriteInput, self._write_input)
        mesh.serve(messages.InputSize, self._input_size)
        mesh.serve(WriteTasks, self._write_tasks)
        mesh.serve(EndTasks, self._end_tasks)
        mesh.serve(ReadTasks, self._read_tasks)
        ReportService(home)
        mesh.serve(FindJobs, self._find)

    def _resident(self, part: JobPart) -> Resident:
        resident = self._home.find(part.job)
        if part.rank is not None and not 0 <= part.rank < resident.job.state.size:
            raise OSError(errno.ENOENT, f"{part.job} has no member {part.rank}")
        if part.task is not None:
            reading.check_task(resident.task_list, part.task)
        return resident

    async def _describe(self, request: messages.Describe, origin: Origin) -> JobBrief:
        if await self._is_unknown(request.part.job):
            return await self._home.unknown.describe(request.part, request.until)
        resident, rank = self._resident(request.part), request.part.rank
        job, state = resident.job, resident.job.state
        if request.until != "now":
            is_enough = request.until == "started"
            await job.changes.until(
                lambda: (is_enough and state.started) or _outcome(state, rank) or job.is_erased
            )
        run, source, outcome = state.run, None, _outcome(state, rank)
        node = run.node_of(rank or 0) if run else ""
        is_one = rank is not None or state.size == 1
        if run and state.started and is_one and (rank is not None or not _is_edited(state)):
            source = Member(node, run.placed.ticket, rank or 0)
            if outcome and (own := run.outcomes.get(source.rank)):  # by which readers know a cut
                outcome = replace(outcome, stdout_size=own.stdout_size, stderr_size=own.stderr_size)
        return JobBrief(state.user, (0, state.size), node, outcome, source)

    async def _had_succeeded(self, request: messages.HadSucceeded, origin: Origin) -> bool:
        return self._home.context.store.releases.has_succeeded(number_of(request.job))

    async def _info(self, request: messages.GetInfo, origin: Origin) -> dict[str, str]:
        if await self._is_unknown(request.part.job):
            return await self._home.unknown.info(request.part)
        resident, task = self._resident(request.part), request.part.task
        if task is not None:
            origin.caller.require_owner(resident.job.id, resident.job.state.user)
            return reading.task_info(resident.task_list, task)
        info = resident.job.info(request.part.rank)
        await add_standing(self._home.context.mesh, [info])
        return info

    async def _command(self, request: messages.CommandJob, origin: Origin) -> None:
        await self._checkpoints.outwait()
        if await self._is_unknown(request.part.job):
            await self._home.unknown.obey(request.part, request.command, origin.caller)
            return
        resident, command, caller = self._resident(request.part), request.command, origin.caller
        job = resident.job
        command.check("job")
        if command.verb == "release" and request.part.rank is None:
            caller.require_owner(job.id, job.state.user)
            await self._home.release(resident, f"released by {caller.user or 'an admin'}")
        elif command.verb == "eof" and job.state.is_list:
            caller.require_owner(job.id, job.state.user)
            if request.part.rank is not None:
                raise OSError(
                    errno.EINVAL,
                    f"a member of a task list has no input; write `eof` to proc/{job.id}/ctl"
                    " to end the whole list",
                )
            resident.task_list.end()
        elif command.verb == "hold":
            raise OSError(errno.EINVAL, "`hold` takes the job's ctl, opened to read and write")
        elif command.verb in ("export", "stage", "borrow") and request.part.rank is None:
            caller.require_owner(job.id, job.state.user, or_admin=False)
            await borrow(job, command)
        else:
            await verbs.obey(job, request.part.rank, command, caller)

    async def _pieces(self, request: messages.GetPieces, origin: Origin) -> Pieces:
        resident = self._resident(request.part)
        origin.caller.require_owner(resident.job.id, resident.job.state.user)
        if resident.job.state.is_list:
            await resident.task_list.outwait_checkpoint()
            return await reading.pieces(resident.task_list, request)
        return await resident.merger(request.stream).pieces(request.offset, request.follow)

    async def _events(self, request: messages.GetEvents, origin: Origin) -> list[bytes]:
        job, first = self._home.find(request.job).job, request.first
        await job.changes.until(
            lambda: len(job.lines) > first or job.state.outcome or job.is_erased
        )
        lines: list[bytes] = []
        size = 0
        while size < EVENTS_BYTES and first + len(lines) < len(job.lines):
            lines.append(json_line(job.lines[first + len(lines)]))
            size += len(lines[-1])
        return lines

    async def _write_input(self, request: messages.WriteInput, origin: Origin) -> None:
        resident = self._resident(request.part)
        origin.caller.require_owner(resident.job.id, resident.job.state.user, or_admin=False)
        await resident.inputs.write(request.part.rank, request.data)

    async def _input_size(self, request: messages.InputSize, origin: Origin) -> int:
        resident = self._resident(request.part)
        is_owner = origin.caller.user == resident.job.state.user
        return resident.inputs.size(request.part.rank) if is_owner else 0

    async def _write_tasks(self, request: WriteTasks, origin: Origin) -> int:
        resident = self._home.find(request.job)
        origin.caller.require_owner(request.job, resident.job.state.user, or_admin=False)
        await resident.task_list.outwait_checkpoint()
        return resident.task_list.write(request.data, request.apart)

    async def _end_tasks(self, request: EndTasks, origin: Origin) -> None:
        resident = self._home.find(request.job)
        origin.caller.require_owner(request.job, resident.job.state.user)
        resident.task_list.end(request.size)

    async def _read_tasks(self, request: ReadTasks, origin: Origin) -> Chunk:
        resident = self._home.find(request.job)
        origin.caller.require_owner(request.job, resident.job.state.user)
        await resident.task_list.outwait_checkpoint()
        return await reading.read_text(resident.task_list, request)

    async def _find(self, request: FindJobs, origin: Origin) -> Page | list[dict[str, str]]:
        await self._checkpoints.outwait()
        return await find_jobs(self._home, request)

    async def _is_unknown(self, job: str) -> bool:
        """Whether only nodes can answer for it. Just after a loss, they get time to report it."""
        home, store = self._home, self._home.context.store
        if not is_job_id(job) or home.has(number_of(job)):
            return False
        wait_s = 0 if store.releases.has(number_of(job)) else home.reconciler.reports_due_s
        return await home.unknown.changes.until(lambda: home.unknown.has(job), wait_s)


def _outcome(state: JobState, rank: int | None) -> Outcome | None:
    """A member that never ran has its job's."""
    own = state.run.outcomes.get(rank) if state.run and rank is not None else None
    return own or state.outcome


def _is_edited(state: JobState) -> bool:
    """Whether the output of a job with one member differs from that member's."""
    return state.is_list or state.settings.label or state.may_run_again or bool(state.earlier_runs)

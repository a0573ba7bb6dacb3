"""Resizing the terminals of a job that has its command."""

from msgspec.structs import replace

from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.terminal.messages import Resize


async def resize(job: HomeJob, rows: int, columns: int) -> None:
    state = job.state
    if (attempt := state.attempt) and state.started:
        await job.until_launched()
        request = Resize(attempt.ticket, rows, columns)
        await job.context.mesh.scatter(attempt.unfinished(), request, job.owner)
    elif not state.outcome:
        job.record(events.Configured(replace(state.settings, pty=(rows, columns))))

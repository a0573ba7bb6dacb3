"""The task that brings a job's nodes into line with what is wanted. Most jobs never have one.

Each step looks only at the job's state and its nodes' reports, so a restart interrupts nothing.
"""

import asyncio
import logging

from uemfs.jobs.elastic.moving import Mover
from uemfs.jobs.elastic.request import NodeRequest
from uemfs.jobs.elastic.resizing import Resizer
from uemfs.jobs.job import HomeJob
from uemfs.model.attempt import Attempt

REVIEW_S = 0.25  # a list's progress is no change of its job
DISK_RETRY_S = 1.0

log = logging.getLogger(__name__)


class NodeFollower:
    """A part of a job (see `HomeJob.part`)."""

    def __init__(self, job: HomeJob) -> None:
        self._job, self._request = job, NodeRequest(job)
        self._attempt: Attempt | None = None
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """For the present attempt, unless that has been done."""
        if (attempt := self._job.state.attempt) and attempt is not self._attempt:
            self.stop()
            self._attempt, self._task = attempt, self._job.tasks.start(self._follow(attempt))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._request.poll(None)

    async def _follow(self, attempt: Attempt) -> None:
        job, state = self._job, self._job.state
        is_command = state.has_command and not state.is_list
        steps = (Mover if is_command else Resizer)(job, attempt, self._request)
        while state.attempt is attempt and not (attempt.is_over or state.abort or state.outcome):
            try:
                await steps.step()
                await job.next_changes(REVIEW_S)
            except OSError as error:
                log.warning("the nodes of %s cannot change yet: %s", job.id, error.strerror)
                await asyncio.sleep(DISK_RETRY_S)
        self._request.poll(None)

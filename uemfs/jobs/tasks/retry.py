"""Retrying after temporary errors of a list's database: a full disk, or too many open files."""

import asyncio
import contextlib
import errno
import logging
from collections.abc import Awaitable, Callable

from uemfs.jobs.job import HomeJob
from uemfs.jobs.tasks.state import ListDamaged

RETRY_S = 1.0

log = logging.getLogger(__name__)


class DatabaseRetry:
    def __init__(self, job: HomeJob) -> None:
        self._job = job
        self._logged = ""

    async def repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        """Until it succeeds, or the job is given up. Only damage ends the job."""
        job = self._job
        while not job.is_erased:
            try:
                return await step()
            except OSError as error:
                cause = str(error.strerror)
                if cause != self._logged:
                    self._logged = cause
                    log.warning("the tasks of %s cannot go on: %s", job.id, cause)
                if isinstance(error, ListDamaged):
                    with contextlib.suppress(OSError):
                        return job.abort("lost", cause, final=True)
                elif error.errno != errno.ENOSPC and job.state.abort and job.state.abort.final:
                    return None  # an error that never clears must not outlast `kill`
            await asyncio.sleep(RETRY_S)
        return None

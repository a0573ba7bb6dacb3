"""Requests for `task/INDEX/` of an array. The element's job answers them, if there is one."""

import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from uemfs.jobs.arrays import reading
from uemfs.jobs.arrays.array import JobArray
from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.jobs.search import add_queue_info
from uemfs.model.describe import Info
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.home import Describe, GetInfo, GetPieces, JobBrief, JobPart, Pieces
from uemfs.peer.requests import Caller

Q = TypeVar("Q")
A = TypeVar("A")

ForJob = Callable[[Q, Origin], Awaitable[A]]


class ElementRequests:
    def __init__(self, home: Home, array: HomeJob, index: int) -> None:
        self._home, self._job, self._index = home, array, index
        self._array: JobArray = home.arrays.of(array)
        self._position = reading.position_of(self._array, index)

    async def describe(
        self, request: Describe, origin: Origin, for_job: ForJob[Describe, JobBrief]
    ) -> JobBrief:
        if element := await self._element(wait=request.until != "now"):
            brief = await for_job(replace(request, part=JobPart(element.id)), origin)
            return replace(brief, ranks=(0, 0), is_element=True)
        outcome = reading.outcome_without_job(self._array, self._position)
        return JobBrief(self._job.state.user, outcome=outcome, is_element=True)

    async def info(self, origin: Origin, for_job: ForJob[GetInfo, Info]) -> Info:
        if element := await self._element(wait=False):
            return await for_job(GetInfo(JobPart(element.id)), origin)
        info = reading.info_without_job(self._array, self._position)
        await add_queue_info(self._home, [info])
        return info

    async def pieces(
        self, request: GetPieces, origin: Origin, for_job: ForJob[GetPieces, Pieces]
    ) -> Pieces:
        if element := await self._element(wait=request.follow):
            return await for_job(replace(request, part=JobPart(element.id)), origin)
        if self._array.results.store.at(self._position):
            raise self._absence()
        return Pieces([], 0)

    async def job_for(self, caller: Caller) -> HomeJob:
        """For a command. It is made if need be."""
        caller.require_owner(self._job.id, self._job.state.user)
        element = await self._array.element(self._position)
        if not element or element.state.released:
            raise self._absence()
        await element.until_answered()
        return element

    async def _element(self, wait: bool) -> HomeJob | None:
        if wait:
            await self._array.until_made(self._position)
        element = self._array.find(self._position)
        return element if element and not element.state.released else None

    def _absence(self) -> OSError:
        was_made = self._array.results.store.at(self._position)
        fate = "has been released" if was_made else "never ran, since its array ended first"
        advice = f"`requeue failed` to {self._job.id} runs those that have not succeeded"
        return OSError(errno.ENOENT, f"{self._job.id}_{self._index} {fate}; {advice}")

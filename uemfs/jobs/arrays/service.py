"""A home's arrays: finding one from its job or from an element, and erasing what they leave."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from uemfs.jobs.arrays import reading
from uemfs.jobs.arrays.array import ArrayHome, JobArray
from uemfs.jobs.arrays.store import ArrayStore, create_tables, erased_arrays
from uemfs.jobs.job import HomeJob
from uemfs.model.describe import Info
from uemfs.model.names import number_of
from uemfs.peer.pacing import in_slices
from uemfs.store.database import Database


class Arrays:
    def __init__(
        self,
        database: Database,
        home: ArrayHome,
        release: Callable[[HomeJob, str], Awaitable[None]],
    ) -> None:
        self._database, self._home, self._release = database, home, release
        create_tables(database)

    def of(self, job: HomeJob) -> JobArray:
        return job.part(JobArray, self._home)

    def around(self, job: HomeJob) -> JobArray | None:
        """The array of which that job is an element."""
        element = job.state.settings.element
        array = self._home.load(number_of(element.array)) if element else None
        return self.of(array) if array else None

    async def admit(self, element: HomeJob) -> None:
        if array := self.around(element):
            await array.admit(element)

    def info(self, job: HomeJob) -> Info:
        """What an array or an element that has not ended adds to its `info`."""
        if job.state.is_array:
            return reading.array_info(self.of(job))
        array = self.around(job)
        reason = reading.why_held(array) if array and array.holds_back(job) else ""
        return {"reason": reason} if reason else {}

    async def erase_leftovers(self) -> None:
        """Of arrays that were erased just before the daemon stopped."""
        for number in erased_arrays(self._database):
            await self.erase_elements(number)

    async def erase_elements(self, array: int) -> None:
        """If that fails, as on a full disk, they go for their age."""
        store = ArrayStore(self._database, array)
        with suppress(OSError):
            store.delete_lines()
            while numbers := store.some_numbers():
                async for number in in_slices(numbers):
                    await self._database.checkpoints.wait("arrays")
                    if element := self._home.load(number):
                        await self._release(element, "its array was released")
                store.delete(numbers)
                await asyncio.sleep(0)

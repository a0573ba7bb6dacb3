"""Whether a node that has been silent for `lost_after` is itself what is away.

Reports pass through registries, so one that is stopped or down silences healthy nodes.
"""

import asyncio
import errno
from collections.abc import Callable
from typing import Literal

from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.home import JobPart
from uemfs.peer.messages.local_jobs import DescribeLocalJob
from uemfs.peer.messages.registry import Fetch
from uemfs.peer.renewal import is_expiry_recent
from uemfs.peer.requests import TOP

DIAL_S = 1.0  # at least; a quarter of `lost_after` if that is more
LONGEST_DIAL_S = 5.0

Finding = Literal["away", "out of reach", "lacks the job", "has the job"]


class Absences:
    def __init__(self, mesh: Mesh, is_cut_off: Callable[[], bool], lost_after_s: float) -> None:
        self._mesh, self._is_cut_off = mesh, is_cut_off
        self._dial_s = min(max(DIAL_S, lost_after_s / 4), LONGEST_DIAL_S)
        self._checks: dict[str, asyncio.Task[bool]] = {}  # one for all of a node's jobs
        self._tasks = TaskSet()

    async def close(self) -> None:
        await self._tasks.close()

    async def check(self, node: str, job: str) -> Finding:
        try:
            await self._mesh.call(node, DescribeLocalJob(JobPart(job)))
        except OSError as error:
            if node not in self._checks:
                self._checks[node] = self._tasks.start(self._may_be_up(node))
                self._checks[node].add_done_callback(lambda _: self._checks.pop(node))
            if not await asyncio.shield(self._checks[node]):
                return "away"
            return "lacks the job" if error.errno == errno.ENOENT else "out of reach"
        return "has the job"

    async def _may_be_up(self, node: str) -> bool:
        try:
            records = await self._mesh.call(TOP, Fetch([node]))
        except OSError:
            return True  # the way to the top has just broken
        if not records:
            return self._is_cut_off()  # then nothing can be known of it from here
        if records[0].state != "down" or records[0].has_expired_certificate:
            return True  # the latter will be back once it has been renewed
        try:
            async with asyncio.timeout(self._dial_s):
                link = await self._mesh.dialler.dial([records[0].info.get("addr", "")], node)
        except OSError as error:
            return error.errno == errno.EKEYEXPIRED or is_expiry_recent()
        link.close("it was only to see that it is up")
        return True

"""Deciding whether a node that has been silent for `lost_after` is lost.

Reports pass through registries, so a registry that is stopped or down silences healthy nodes.
"""

import asyncio
import errno
import math
from typing import Literal
from weakref import WeakKeyDictionary

from uemfs.jobs.job import HomeContext, HomeJob
from uemfs.model.units import format_number
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.messages.home import JobPart
from uemfs.peer.messages.local_jobs import DescribeLocalJob
from uemfs.peer.messages.registry import Fetch
from uemfs.peer.renewal import is_expiry_recent
from uemfs.peer.requests import TOP

DIAL_S = 1.0  # at least; a quarter of `lost_after` if that is more
LONGEST_DIAL_S = 5.0

Finding = Literal["away", "out of reach", "lacks the job", "has the job"]


class SilentNodes:
    def __init__(self, context: HomeContext) -> None:
        self._mesh, self._is_cut_off = context.mesh, context.is_cut_off
        self._lost_after_s = context.times.lost_after_s
        self._dial_s = min(max(DIAL_S, self._lost_after_s / 4), LONGEST_DIAL_S)
        # When each silent node of a job was found to be up, and so able to report.
        self._found_up: WeakKeyDictionary[HomeJob, dict[str, float]] = WeakKeyDictionary()
        self._checks: dict[str, asyncio.Task[bool]] = {}  # one for all of a node's jobs
        self._tasks = TaskSet()

    async def close(self) -> None:
        await self._tasks.close()

    def next_check_s(self, job: HomeJob) -> float:
        return max(0.01, self._lost_after_s - job.watch.longest_silence_s())

    async def lost(self, job: HomeJob) -> dict[str, str]:
        """The job's nodes that are to be given up, each with the reason."""
        silent = job.watch.silent_for(self._lost_after_s)
        reasons = (
            await asyncio.gather(*(self._why_lost(job, it) for it in silent)) if silent else []
        )
        return {node: why for node, why in zip(silent, reasons, strict=True) if why}

    async def _why_lost(self, job: HomeJob, node: str) -> str:
        """Empty if it is not lost after all."""
        watch, heard = job.watch, job.watch.last_heard(node)
        if heard == -math.inf:
            return watch.why_given_up or f"an admin gave up the node {node}"
        finding = await self._check(node, job.id)
        if watch.last_heard(node) != heard:
            return ""
        if finding == "away":
            return f"the node {node} was away for {format_number(self._lost_after_s)} s"
        # A node that has the job gets one more period to report: it may only just have come back.
        # If it stays silent, what it has is only an earlier attempt.
        found_up = self._found_up.setdefault(job, {})
        if finding == "lacks the job" or (finding == "has the job" and found_up.get(node) == heard):
            return f"the node {node} has lost its record of it"
        watch.on_heard(node)
        if finding == "has the job":
            found_up[node] = watch.last_heard(node)
        return ""

    async def _check(self, node: str, job: str) -> Finding:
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

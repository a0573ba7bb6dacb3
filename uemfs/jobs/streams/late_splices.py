"""Feeding a member from another job's stored output, as the member's home directs it.

The member's node pulls the data, and its shepherd counts what it has taken, so any daemon may
restart. Only this code ends the input, once the sender's home has said that the output is whole.
"""

import asyncio
import errno
import math
from typing import TypeVar

from uemfs.jobs.job import HomeJob
from uemfs.model.names import home_of
from uemfs.model.splice import BROKEN, LateSplice
from uemfs.peer import uptime
from uemfs.peer.concurrency import RETRY_S, patiently
from uemfs.peer.messages.late_splices import CheckSender, CutShort, PullStored, SenderState
from uemfs.peer.messages.node import Member
from uemfs.peer.requests import Request

R = TypeVar("R")


class LateFeed:
    def __init__(self, job: HomeJob, splice: LateSplice, member: Member, start: int) -> None:
        """`start` is how much of the member's input came before the splice."""
        self._job, self._member, self._start = job, member, start
        self._splice = splice.of(member.rank)
        self._mesh, self._patience_s = job.context.mesh, job.context.times.lost_after_s

    async def run(self) -> int:
        """Returns the size of the whole input. EPIPE if it is over, or the job now fails."""
        try:
            return await self._feed()
        except BrokenPipeError:
            raise
        except OSError as error:
            await self._fail(f"{BROKEN} {self._splice.sender} broke: {error.strerror}")
        raise OSError(errno.EPIPE, "the splice broke")

    async def _feed(self) -> int:
        await self._pull()
        size = (await self._check(until_ended=True)).size
        fed = await self._pull()  # a later attempt of the sender may have added to its output
        if fed - self._start < size:
            raise OSError(errno.EIO, f"its output from byte {fed - self._start} on is gone")
        await self._check(until_ended=True)
        return fed

    async def _pull(self) -> int:
        request = PullStored(self._member, self._splice.sender, self._start)
        fed, stalled_at = -1, 0.0
        while (pulled := await self._ask(self._member.node, request)).fault:
            sender = await self._check(until_ended=False)
            if pulled.fed > fed or not sender.has_ended:  # its home says when a running one is lost
                fed, stalled_at = pulled.fed, uptime.now()
            if not pulled.may_pass or uptime.now() - stalled_at > self._patience_s:
                raise OSError(errno.EIO, pulled.fault)
            await asyncio.sleep(RETRY_S)
        return pulled.fed

    async def _check(self, until_ended: bool) -> SenderState:
        request = CheckSender(self._splice, until_ended)
        sender = await self._ask(home_of(self._splice.sender.job), request)
        if sender.fault:
            raise OSError(errno.EIO, sender.fault)
        return sender

    async def _ask(self, server: str, request: Request[R]) -> R:
        """A registry that has restarted knows no server that has yet to join it."""
        deadline = math.inf
        while True:
            try:
                return await patiently(
                    lambda: self._mesh.call(server, request, self._job.owner), math.inf
                )
            except FileNotFoundError:
                deadline = min(deadline, uptime.now() + self._patience_s)
                if uptime.now() >= deadline:
                    raise
            await asyncio.sleep(RETRY_S)

    async def _fail(self, reason: str) -> None:
        job, attempt = self._job, self._job.state.attempt
        if attempt and job.state.splices:
            await self._mesh.scatter(attempt.unfinished(), CutShort(attempt.ticket), job.owner)
        while job.state.attempt is attempt and not job.is_erased:
            try:
                return job.abort("failed", reason, final=True)
            except OSError:  # a full disk
                await asyncio.sleep(RETRY_S)
        return None

"""Moving spliced data: the receiver's node pulls it from the sender's, pipe to pipe."""

import asyncio
import errno
import itertools
import math
import os
from collections import deque
from contextlib import suppress

from uemfs.model.names import home_of
from uemfs.model.splice import BROKEN, Splice
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.process import Process
from uemfs.node.shepherd.order import Order
from uemfs.peer.concurrency import TaskSet, patiently
from uemfs.peer.mesh import Handlers, Mesh, Origin
from uemfs.peer.messages.home import Describe, JobBrief, JobPart, Until
from uemfs.peer.messages.late_splices import CutShort
from uemfs.peer.messages.node import Member, Start
from uemfs.peer.renewal import call_despite_expiry
from uemfs.peer.requests import Caller
from uemfs.splice.messages import HangUp, Pull
from uemfs.splice.node_pipes import PULLS_AT_ONCE, Pipe, Sender


class Splices:
    def __init__(self, mesh: Mesh, grants: Grants) -> None:
        self._mesh, self._grants = mesh, grants
        self._senders: dict[tuple[Member, int], Sender] = {}
        self._tasks = TaskSet()
        grants.on_process.append(self._connect)

    def handlers(self) -> Handlers:
        return {Pull: self._pull, HangUp: self._hang_up, CutShort: self._cut_short}

    @property
    def jobs(self) -> set[str]:
        """The jobs whose data a receiver may still pull from this node."""
        return {member.ticket.job for member, _ in self._senders}

    async def close(self) -> None:
        await self._tasks.close()

    def _connect(self, grant: Grant, rank: int, process: Process) -> None:
        senders: list[Sender] = []
        for splice in process.pipes:
            pipe, owner = Pipe(process, splice), Caller(grant.user)
            if splice.is_input:
                self._tasks.start(self._receive(pipe, owner, senders))
            else:
                key = Member(self._mesh.name, grant.ticket, rank), splice.near.descriptor
                senders.append(sender := Sender(pipe))
                self._senders[key] = sender
                self._tasks.start(self._send(key, owner))

    async def _send(self, key: tuple[Member, int], owner: Caller) -> None:
        """Serve pulls until the receiver is done. As in a pipe, data outlasts its writer."""
        sender, fault = self._senders[key], ""
        splice = sender.pipe.splice
        ending = self._tasks.start(self._far_end(splice, "ended", owner))
        ending.add_done_callback(lambda _: sender.give_up())
        filling = self._tasks.start(sender.fill())
        await sender.changes.until(lambda: sender.is_unwanted)
        brief = ending.result() if ending.done() else None
        if brief and brief.outcome and brief.outcome.state == "lost":
            fault = f"its splice to {splice.far} broke: {brief.outcome.reason}"
        ending.cancel()
        del self._senders[key]
        filling.cancel()
        await asyncio.wait([filling])
        await sender.pipe.close(fault)

    async def _receive(self, pipe: Pipe, owner: Caller, senders: list[Sender]) -> None:
        """Once the member has ended, its unread data is lost and its sender gets SIGPIPE."""
        copying = self._tasks.start(self._copy(pipe, owner))
        ending = self._tasks.start(pipe.member_ended())
        ending.add_done_callback(lambda _: copying.cancel())
        await asyncio.wait([copying])
        ending.cancel()
        fault = "" if copying.cancelled() else copying.result()
        for sender in senders if fault else ():
            sender.is_cut_short = True
        await pipe.close(fault)

    async def _copy(self, pipe: Pipe, owner: Caller) -> str:
        """Why the splice broke; empty if it came to its end."""
        far = pipe.splice.far
        brief = await self._far_end(pipe.splice, "started", owner)
        if not brief or not (source := brief.source):
            return f"{BROKEN} {far} broke: that job ended or went before it could send"

        async def pull(serial: int) -> memoryview | OSError:
            request = Pull(source, far.descriptor, serial)
            try:
                return await call_despite_expiry(self._mesh, source.node, request, owner)
            except OSError as error:
                return error

        await pipe.opened()
        pulls = map(self._tasks.start, map(pull, itertools.count()))
        pulling = deque(itertools.islice(pulls, PULLS_AT_ONCE))
        try:
            while data := await pulling.popleft():
                if isinstance(data, OSError):
                    return f"{BROKEN} {far} broke: {data.strerror}"
                pulling.append(next(pulls))
                await pipe.write(data)
        except BrokenPipeError:
            pass
        finally:
            for task in pulling:
                task.cancel()
        self._tasks.start(self._stop_sender(HangUp(source, far.descriptor), owner))
        return ""

    async def _stop_sender(self, request: HangUp, owner: Caller) -> None:
        with suppress(OSError):  # then the sender's node learns it when this member ends
            await patiently(lambda: self._mesh.call_directly(request.member.node, request, owner))

    async def _far_end(self, splice: Splice, until: Until, owner: Caller) -> JobBrief | None:
        """None if there is no such job any more."""
        job, rank = splice.far.job, splice.far.rank

        async def ask(request: Describe) -> JobBrief:
            return await patiently(lambda: self._mesh.call(home_of(job), request, owner), math.inf)

        try:
            await ask(Describe(JobPart(job), "started"))  # until then it may have no members
            return await ask(Describe(JobPart(job, rank), until))
        except OSError:
            return None

    async def _sender(self, request: Pull | HangUp, caller: Caller) -> Sender:
        member, key = request.member, (request.member, request.descriptor)
        if key not in self._senders and (grant := self._grants.unsettled.get(member.ticket)):
            await self._grants.process(member, Caller(grant.user))  # it may be about to start
        if key not in self._senders:
            raise OSError(errno.ENOENT, f"it never started, or the daemon of {member.node} stopped")
        sender = self._senders[key]
        caller.require_owner(member.ticket.job, sender.pipe.splice.reader, or_admin=False)
        return sender

    async def _pull(self, request: Pull, origin: Origin) -> memoryview:
        return memoryview(await (await self._sender(request, origin.caller)).pull(request.serial))

    async def _hang_up(self, request: HangUp, origin: Origin) -> None:
        (await self._sender(request, origin.caller)).give_up()

    async def _cut_short(self, request: CutShort, origin: Origin) -> None:
        if await self._grants.find(request.ticket, origin.caller):
            for (member, _), sender in self._senders.items():
                sender.is_cut_short |= member.ticket == request.ticket


async def add_splices(
    start: Start, grant: Grant, rank: int, order: Order, process: Process
) -> None:
    """Make the member's pipes. As the first hook, it has done so before `Splices` looks."""
    for splice in (it.of(rank) for it in start.splices if it.near.rank in (None, rank)):
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.close(reading if splice.is_input else writing)  # the shepherd opens it through /proc
        pipe = process.pipes[splice] = writing if splice.is_input else reading
        order.splices[splice.near.descriptor] = f"/proc/{os.getpid()}/fd/{pipe}", splice.is_input
    if 0 in order.splices:
        order.stdin = None

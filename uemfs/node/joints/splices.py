"""Moving spliced data: the receiver's node pulls it from the sender's, pipe to pipe."""

import asyncio
import errno
import itertools
import math
from collections import deque
from contextlib import suppress

from uemfs.model.names import home_of
from uemfs.model.splice import Splice
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.joints.pipes import PULLS_AT_ONCE, Outlet, Pipe
from uemfs.node.running.process import Process
from uemfs.peer.concurrency import TaskSet, patiently
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.home import Describe, JobBrief, JobPart, Until
from uemfs.peer.messages.joints import HangUp, Pull
from uemfs.peer.messages.node import Member
from uemfs.peer.renewal import call_despite_expiry
from uemfs.peer.requests import Caller


class Splices:
    def __init__(self, mesh: Mesh, members: Grants) -> None:
        self._mesh, self._members = mesh, members
        self._outlets: dict[tuple[Member, int], Outlet] = {}
        self._tasks = TaskSet()
        members.on_process.append(self._connect)
        mesh.serve(Pull, self._pull)
        mesh.serve(HangUp, self._hang_up)

    @property
    def jobs(self) -> set[str]:
        """Those whose data a receiver may yet pull from here."""
        return {member.ticket.job for member, _ in self._outlets}

    async def close(self) -> None:
        await self._tasks.close()

    def _connect(self, grant: Grant, rank: int, process: Process) -> None:
        outlets: list[Outlet] = []
        for splice in process.pipes:
            pipe, owner = Pipe(process, splice), Caller(grant.user)
            if splice.is_input:
                self._tasks.start(self._receive(pipe, owner, outlets))
            else:
                key = Member(self._mesh.name, grant.ticket, rank), splice.near.descriptor
                outlets.append(outlet := Outlet(pipe))
                self._outlets[key] = outlet
                self._tasks.start(self._offer(key, owner))

    async def _offer(self, key: tuple[Member, int], owner: Caller) -> None:
        """It outlasts its own member, as what lies in a pipe does, but not its receiver."""
        outlet, fault = self._outlets[key], ""
        splice = outlet.pipe.splice
        ending = self._tasks.start(self._far_end(splice, "ended", owner))
        ending.add_done_callback(lambda _: outlet.give_up())
        filling = self._tasks.start(outlet.fill())
        await outlet.changes.until(lambda: outlet.is_unwanted)
        brief = ending.result() if ending.done() else None
        if brief and brief.outcome and brief.outcome.state == "lost":
            fault = f"its splice to {splice.far} broke: {brief.outcome.reason}"
        ending.cancel()
        del self._outlets[key]
        filling.cancel()
        await asyncio.wait([filling])
        await outlet.pipe.close(fault)

    async def _receive(self, pipe: Pipe, owner: Caller, outlets: list[Outlet]) -> None:
        """What a member that has ended did not read is lost, and its sender gets SIGPIPE."""
        copying = self._tasks.start(self._copy(pipe, owner))
        ending = self._tasks.start(pipe.abandoned())
        ending.add_done_callback(lambda _: copying.cancel())
        await asyncio.wait([copying])
        ending.cancel()
        fault = "" if copying.cancelled() else copying.result()
        for outlet in outlets if fault else ():
            outlet.is_cut_short = True
        await pipe.close(fault)

    async def _copy(self, pipe: Pipe, owner: Caller) -> str:
        """Why the splice broke; empty if it came to its end."""
        far = pipe.splice.far
        brief = await self._far_end(pipe.splice, "started", owner)
        if not brief or not (sender := brief.source):
            return f"its splice from {far} broke: that job ended or went before it could send"

        async def pull(serial: int) -> memoryview | OSError:
            request = Pull(sender, far.descriptor, serial)
            try:
                return await call_despite_expiry(self._mesh, sender.node, request, owner)
            except OSError as error:
                return error

        await pipe.opened()
        pulls = map(self._tasks.start, map(pull, itertools.count()))
        pulling = deque(itertools.islice(pulls, PULLS_AT_ONCE))
        try:
            while data := await pulling.popleft():
                if isinstance(data, OSError):
                    return f"its splice from {far} broke: {data.strerror}"
                pulling.append(next(pulls))
                await pipe.write(data)
        except BrokenPipeError:
            pass
        finally:
            for task in pulling:
                task.cancel()
        self._tasks.start(self._say_enough(HangUp(sender, far.descriptor), owner))
        return ""

    async def _say_enough(self, request: HangUp, owner: Caller) -> None:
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

    async def _outlet(self, request: Pull | HangUp, caller: Caller) -> Outlet:
        member, key = request.member, (request.member, request.descriptor)
        if key not in self._outlets and (grant := self._members.grants.get(member.ticket)):
            await self._members.process(member, Caller(grant.user))  # it may be about to start
        if key not in self._outlets:
            raise OSError(errno.ENOENT, f"it never started, or the daemon of {member.node} stopped")
        outlet = self._outlets[key]
        caller.require_owner(member.ticket.job, outlet.pipe.splice.reader, or_admin=False)
        return outlet

    async def _pull(self, request: Pull, origin: Origin) -> memoryview:
        return memoryview(await (await self._outlet(request, origin.caller)).pull(request.serial))

    async def _hang_up(self, request: HangUp, origin: Origin) -> None:
        (await self._outlet(request, origin.caller)).give_up()

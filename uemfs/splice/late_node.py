"""Late splices at the receiver's node, which reads the sender's output as any client would."""

import asyncio
import errno
from collections.abc import Awaitable, Callable

from uemfs.model.splice import End
from uemfs.ninep.files import Handle
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.process import Process
from uemfs.node.shepherd import wire
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Handlers, Origin
from uemfs.peer.messages.late_splices import CanPullStored, Pulled, PullStored
from uemfs.peer.requests import Caller

PIECE_BYTES = 512 << 10

OpenOutput = Callable[[End, Caller], Awaitable[Handle]]


class LateSplices:
    def __init__(self, grants: Grants, open_output: OpenOutput) -> None:
        self._grants, self._open_output = grants, open_output
        self._pulls: dict[Process, asyncio.Task[Pulled | None]] = {}
        self._tasks = TaskSet()

    def handlers(self) -> Handlers:
        return {PullStored: self._pull, CanPullStored: self._can_pull}

    async def close(self) -> None:
        await self._tasks.close()

    async def _can_pull(self, request: CanPullStored, origin: Origin) -> None:
        pass

    async def _pull(self, request: PullStored, origin: Origin) -> Pulled:
        """The data flows on while the home that asked is away."""
        process = await self._grants.process(request.member, origin.caller, or_admin=False)
        if process and process not in self._pulls:
            self._pulls[process] = self._tasks.start(self._run(process, request, origin.caller))
        pulled = await asyncio.shield(self._pulls[process]) if process else None
        if pulled is None:
            raise OSError(errno.EPIPE, "the program's input has been ended or closed")
        return pulled

    async def _run(self, process: Process, request: PullStored, owner: Caller) -> Pulled | None:
        copying = self._tasks.start(self._copy(process, request, owner))
        closing = self._tasks.start(_input_is_over(process))
        try:
            await asyncio.wait([copying, closing], return_when=asyncio.FIRST_COMPLETED)
            return None if closing.done() else copying.result()
        finally:
            copying.cancel()
            closing.cancel()
            del self._pulls[process]

    async def _copy(self, process: Process, request: PullStored, owner: Caller) -> Pulled | None:
        fed = 0
        try:
            fed = await process.feed(0, b"", False)
            output = await self._open_output(request.sender, owner)
            try:
                while data := await output.read(fed - request.start, PIECE_BYTES):
                    fed = await process.feed(fed, bytes(data), False)
            finally:
                await output.close(orderly=True)
        except BrokenPipeError:
            return None
        except OSError as error:
            return Pulled(fed, str(error.strerror), error.errno in (errno.EHOSTDOWN, errno.ENOENT))
        return Pulled(fed)


async def _input_is_over(process: Process) -> None:
    while (channel := process.channel) and channel.input in (wire.INPUT_READY, wire.INPUT_FULL):
        await channel.next_status()

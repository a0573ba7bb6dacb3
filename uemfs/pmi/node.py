"""Passing the barriers of MPI ranks on to the job's home, and fetching its keys once a node."""

import asyncio
import errno
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.grants.orders import free_descriptor
from uemfs.node.running.process import Process
from uemfs.node.shepherd import wire
from uemfs.node.shepherd.order import Order
from uemfs.peer.concurrency import RETRY_S, TaskSet
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.node import Start
from uemfs.peer.requests import Caller, Request
from uemfs.pmi.messages import Fence, GetKeys, Keys

R = TypeVar("R")


class PmiRelay:
    def __init__(self, mesh: Mesh, grants: Grants) -> None:
        self._mesh = mesh
        self._known: WeakKeyDictionary[Grant, tuple[int, Keys]] = WeakKeyDictionary()
        self._fetching: WeakKeyDictionary[Grant, asyncio.Lock] = WeakKeyDictionary()
        self._tasks = TaskSet()
        grants.on_process.append(self._listen)  # not a start hook: adopted ranks ask too

    async def close(self) -> None:
        await self._tasks.close()

    def _listen(self, grant: Grant, rank: int, process: Process) -> None:
        if process.channel:
            process.channel.listen(lambda it: self._tasks.start(self._answer(grant, rank, it)))

    async def _answer(self, grant: Grant, rank: int, question: list[Any]) -> None:
        process, (barriers, asked) = grant.processes[rank], question
        try:
            if isinstance(asked, dict):
                await self._ask_home(grant, Fence(grant.ticket, rank, barriers, asked))
                process.tell(wire.ANSWER, None)
            else:
                process.tell(wire.ANSWER, (await self._keys(grant, barriers)).get(asked))
        except OSError as error:
            process.tell(wire.FAIL, f"MPI cannot start: {error.strerror}")

    async def _keys(self, grant: Grant, barriers: int) -> Keys:
        async with self._fetching.setdefault(grant, asyncio.Lock()):
            if self._known.get(grant, (0, {}))[0] < barriers:
                self._known[grant] = barriers, await self._ask_home(grant, GetKeys(grant.ticket))
        return self._known.get(grant, (0, {}))[1]

    async def _ask_home(self, grant: Grant, request: Request[R]) -> R:
        while True:
            try:
                return await self._mesh.call(grant.home, request, Caller(grant.user))
            except OSError as error:
                # A daemon that has just restarted knows no other server until it has joined.
                if error.errno not in (errno.EHOSTDOWN, errno.ENOENT) or grant.has_ended:
                    raise
            await asyncio.sleep(RETRY_S)


async def add_pmi(start: Start, grant: Grant, rank: int, order: Order, process: Process) -> None:
    nodes, procs = len(start.nodes), start.settings.procs or 1
    descriptor = free_descriptor(start, rank, taken=order.start_descriptor)
    variables = {
        "PMI_FD": descriptor,
        "PMI_RANK": rank,
        "PMI_SIZE": nodes * procs,
        "MPI_LOCALNRANKS": procs,
        "MPI_LOCALRANKID": rank % procs,
    }
    order.overrides |= {key: str(value) for key, value in variables.items()}
    mapping, app = f"(vector,(0,{nodes},{procs}))", start.apps[rank] if start.apps else 0
    order.mpi = descriptor, str(start.ticket), nodes * procs, mapping, app

"""Passing requests for a member's directory to its owner's cwd server."""

import asyncio
import errno
import itertools
import logging
import os
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from uemfs.beside.messages import GetStart
from uemfs.export.cwd import server
from uemfs.model.events import Inherited
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.accounts import Accounts
from uemfs.peer.concurrency import TaskSet, patiently
from uemfs.peer.mesh import Handlers, Mesh, Origin
from uemfs.peer.messages.cwd import ReadCwd
from uemfs.peer.messages.node import Member
from uemfs.peer.requests import Caller

ANSWER_S = 20.0
IDLE_S = 30.0  # then the process ends; this is longer than any request waits
AT_ONCE = 8  # requests for one directory, and so the threads that it can hold if it hangs
REMEMBERED_MEMBERS = 1024

Ids = tuple[int, ...]  # uid, gid and groups; none for the daemon's own

log = logging.getLogger(__name__)


class WorkingDirectories:
    def __init__(self, mesh: Mesh, grants: Grants) -> None:
        self._mesh, self._grants, self._accounts = mesh, grants, Accounts()
        self._paths: dict[Member, str] = {}
        self._servers: dict[Ids, _ServerProcess] = {}
        self._tasks = TaskSet()

    def handlers(self) -> Handlers:
        return {ReadCwd: self._read}

    async def close(self) -> None:
        await self._tasks.close()

    async def _read(self, request: ReadCwd, origin: Origin) -> bytes:
        member = request.member
        grant = await self._grants.find(member.ticket, origin.caller, or_admin=False)
        if not grant or member.node != self._mesh.name:
            raise OSError(errno.ENOENT, f"{member.node} no longer has {member.ticket.job}")
        if (path := self._paths.get(member)) is None:
            path = await self._path_of(grant, member.rank)
            if len(self._paths) >= REMEMBERED_MEMBERS:
                self._paths.clear()
            self._paths[member] = path
        account = await self._accounts.find(grant.user)
        ids = (*it[:2], *it[2]) if (it := account.credentials) else ()
        if ids not in self._servers:
            self._servers[ids] = _ServerProcess()
            self._tasks.start(self._keep(ids))
        path = os.path.join(account.home, path)
        where = f"the directory {os.fsencode(path).decode(errors='replace')} on {member.node}"
        try:
            async with asyncio.timeout(ANSWER_S):
                return await self._servers[ids].ask(path, request.listing, request.requests)
        except TimeoutError:
            raise OSError(errno.ETIMEDOUT, f"{where} does not answer") from None
        except OSError as error:
            raise OSError(error.errno, f"{where} cannot be read: {error.strerror}") from None

    async def _keep(self, ids: Ids) -> None:
        try:
            await self._servers[ids].run(self._grants.orders.python, ids)
        except OSError as error:
            log.warning("a cwd server cannot start: %s", error.strerror)
        finally:
            self._servers.pop(ids).fail()

    async def _path_of(self, grant: Grant, rank: int | None) -> str:
        """From the user's home. A node does not store it, so the job's home is asked."""
        request, owner, orders = GetStart(grant.job), Caller(grant.user), self._grants.orders
        start = await patiently(lambda: self._mesh.call(grant.home, request, owner))
        if start.ticket != grant.ticket or rank not in (None, *orders.ranks(start)):
            raise OSError(errno.ENOENT, f"that member of {grant.job} has left {orders.node}")
        is_outer, rank = rank is None, orders.ranks(start)[0] if rank is None else rank
        start = start.of(rank)
        if is_outer and start.settings.loans:
            return ""  # as for the start of a job beside it
        if grant.record.want.is_beside and not start.settings.dir:
            return await self._path_of(await self._outer_of(grant), None)
        bare = replace(start, inherited=Inherited(start.inherited.dir), is_boot=False)
        path = orders.build(grant.record, bare, rank).directory
        for loan in start.settings.loans:
            if any(
                os.fsencode(f"{os.path.normpath(path)}/").startswith(it + b"/") for it in loan.paths
            ):
                fault = f"the directory of {grant.job} comes from its `{loan.verb}`"
                raise OSError(errno.EOPNOTSUPP, f"{fault}, and only the job itself sees that")
        return path

    async def _outer_of(self, grant: Grant) -> Grant:
        inside = grant.record.want.inside
        record = self._grants.records.latest_of(inside)
        outer = record and await self._grants.find(record.ticket, Caller(grant.user), False)
        if not outer:
            raise OSError(errno.ENOENT, f"{grant.job} had the directory of {inside}, which is gone")
        return outer


class _ServerProcess:
    def __init__(self) -> None:
        self._requests: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting: dict[int, tuple[asyncio.Future[tuple[int, bytes]], asyncio.Semaphore]] = {}
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._serials = itertools.count()
        self._idle: asyncio.Timeout | None = None
        self._is_over = False

    async def ask(self, directory: str, listing: int, requests: bytes) -> bytes:
        """A request keeps its turn until it is answered, even if nobody waits for it any more."""
        loop, turns, path = (
            asyncio.get_running_loop(),
            self._turns[directory],
            os.fsencode(directory),
        )
        if self._idle and not self._idle.expired():
            self._idle.reschedule(loop.time() + IDLE_S)
        await turns.acquire()
        serial, answer = next(self._serials), loop.create_future()
        self._waiting[serial] = answer, turns
        header = server.REQUEST.pack(serial, listing, len(path), len(requests))
        self._requests.put_nowait(header + path + requests)
        if self._is_over:
            self.fail()
        failure, replies = await answer
        if failure:
            raise OSError(failure, os.strerror(failure))
        return bytes(replies)

    async def run(self, python: str, ids: Ids) -> None:
        """Until it has been idle, or has died."""
        command = python, "-I", "-Xutf8", "-m", server.__name__, *map(str, ids)
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE, cwd="/"
        )
        assert process.stdin and process.stdout
        sending = asyncio.create_task(self._send(process.stdin))
        try:
            with suppress(TimeoutError, asyncio.IncompleteReadError):
                async with asyncio.timeout(IDLE_S) as self._idle:
                    while True:
                        header = await process.stdout.readexactly(server.REPLY.size)
                        serial, failure, size = server.REPLY.unpack(header)
                        self._finish(serial, failure, await process.stdout.readexactly(size))
        finally:
            sending.cancel()
            process.stdin.close()
            with suppress(ProcessLookupError):
                process.kill()

    def fail(self) -> None:
        """Its callers try again, and then get another process."""
        self._is_over = True
        for serial in list(self._waiting):
            self._finish(serial, errno.EHOSTDOWN, b"")

    async def _send(self, pipe: asyncio.StreamWriter) -> None:
        with suppress(OSError, RuntimeError):  # it has died, as `run` will see
            while True:
                pipe.write(await self._requests.get())
                await pipe.drain()

    def _finish(self, serial: int, failure: int, replies: bytes) -> None:
        answer, turns = self._waiting.pop(serial)
        turns.release()
        if not answer.done():
            answer.set_result((failure, replies))

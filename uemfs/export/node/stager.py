"""Prepares the files of a job with `export` or `stage`, once for all of its members here."""

import asyncio
import errno
import os
import secrets
import time
from pathlib import Path

from uemfs.export.messages import FetchBlock
from uemfs.export.node.blocks import BlockFetcher
from uemfs.export.node.download import Download
from uemfs.export.node.scratch import Scratch
from uemfs.model.resources import Ticket
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.accounts import Accounts
from uemfs.node.running.process import Process
from uemfs.node.shepherd.order import Order
from uemfs.peer.mesh import Handlers, Mesh
from uemfs.peer.messages.node import Start

_CACHE = "blocks-1"  # the number is that of its format


class Stager:
    def __init__(self, mesh: Mesh, grants: Grants, directory: Path, cache_limit: int) -> None:
        self._accounts = Accounts()
        self._grants, self._directory = grants, directory
        self._blocks = BlockFetcher(mesh, grants, directory / _CACHE, cache_limit)
        self._tasks = self._blocks.tasks
        self._downloads: dict[Ticket, tuple[Scratch, asyncio.Task[OSError | None]]] = {}

    def handlers(self) -> Handlers:
        return {FetchBlock: self._blocks.pass_on}

    async def start(self) -> None:
        """Once the members of an earlier daemon have been adopted."""
        running = {str(it.ticket): it for it in self._grants.unsettled.values() if it.started}
        for path in await asyncio.to_thread(lambda: list(self._directory.glob("*~*"))):
            grant = running.get(path.name.rpartition("~")[0])
            self._tasks.start(self._delete_after(grant, Scratch(path)))

    async def close(self) -> None:
        await self._tasks.close()

    async def add_to_start(
        self, start: Start, grant: Grant, rank: int, order: Order, process: Process
    ) -> None:
        """Give the order its scratch directory, once all that is staged is there."""
        ticket, exports = start.ticket, start.settings.loans
        account = await self._accounts.find(order.user)
        if any(it.verb == "stage" for it in exports):
            process.begin_staging()
        if ticket not in self._downloads:
            scratch = Scratch(self._directory / f"{ticket}~{secrets.token_hex(4)}")
            work = Download(self._blocks, start, order.user, scratch).run(order.directory, account)
            self._downloads[ticket] = scratch, self._tasks.start(work)
            self._tasks.start(self._delete_after(grant, scratch))
        scratch, download = self._downloads[ticket]
        began, limit_s = time.monotonic(), order.time_limit_s
        await asyncio.wait([download], timeout=limit_s)
        if not download.done():
            late = f"its files did not arrive within its time limit of {limit_s:g} s"
            raise OSError(errno.ETIME, late)
        if error := download.result():
            number = errno.EIO if isinstance(error, TimeoutError) else error.errno
            raise OSError(number, f"its files did not arrive: {error.strerror}")
        order.time_limit_s = limit_s and limit_s - int(time.monotonic() - began)
        shown = {os.fsdecode(path): it for it in exports for path in it.paths}
        order.exports = tuple((path, it.name * (it.verb == "export")) for path, it in shown.items())
        order.scratch = str(scratch.directory)

    async def _delete_after(self, grant: Grant | None, scratch: Scratch) -> None:
        if grant:
            await self._grants.changes.until(lambda: grant.has_ended)
            if pair := self._downloads.pop(grant.ticket, None):
                pair[1].cancel()
                await asyncio.wait([pair[1]])
        await asyncio.to_thread(scratch.delete)

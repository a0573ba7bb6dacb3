"""Makes ready the files of each job that borrows some, once for all of its members here."""

import asyncio
import errno
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from uemfs.export import manifest, wire
from uemfs.export.manifest import BLOCK_BYTES, MAX_MANIFEST_BYTES, ManifestEntry
from uemfs.export.messages import FetchBlock
from uemfs.export.node.blocks import BlockFetcher, upstream_of
from uemfs.export.node.scratch import Scratch
from uemfs.model.loan import is_plain
from uemfs.model.resources import Ticket
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.accounts import Account, Accounts
from uemfs.node.running.process import Process
from uemfs.node.shepherd.order import Order
from uemfs.peer.mesh import Handlers, Mesh
from uemfs.peer.messages.node import Start

BLOCKS_IN_FLIGHT = 8
PAUSE_S = 0.02, 1.0  # the first and the longest, while the lender still reads its files

_CACHE = "blocks-1"  # the number is that of its format

_Piece = tuple[str, ManifestEntry, int, bytes]  # its loan, file, offset and digest


class Stager:
    def __init__(self, mesh: Mesh, members: Grants, directory: Path, cache_limit: int) -> None:
        self._accounts = Accounts()
        self._node, self._members, self._directory = mesh.name, members, directory
        self._blocks = BlockFetcher(mesh, members, directory / _CACHE, cache_limit)
        self._tasks = self._blocks.tasks
        self._fillings: dict[Ticket, tuple[Scratch, asyncio.Task[OSError | None]]] = {}

    def handlers(self) -> Handlers:
        return {FetchBlock: self._blocks.pass_on}

    async def start(self) -> None:
        """Once the members of an earlier daemon have been adopted."""
        running = {str(it.ticket): it for it in self._members.grants.values() if it.started}
        for path in await asyncio.to_thread(lambda: list(self._directory.glob("*~*"))):
            grant = running.get(path.name.rpartition("~")[0])
            self._tasks.start(self._clear_after(grant, Scratch(path)))

    async def close(self) -> None:
        await self._tasks.close()

    async def add_to_start(
        self, start: Start, grant: Grant, rank: int, order: Order, process: Process
    ) -> None:
        """Give the order its scratch directory, once all that is staged is there."""
        ticket, loans = start.ticket, start.settings.loans
        account = await self._accounts.find(order.user)
        if any(loan.verb == "stage" for loan in loans):
            process.begin_staging()
        if ticket not in self._fillings:
            scratch = Scratch(self._directory / f"{ticket}~{secrets.token_hex(4)}")
            filling = self._tasks.start(self._fill(scratch, start, order, account))
            self._fillings[ticket] = scratch, filling
            self._tasks.start(self._clear_after(grant, scratch))
        scratch, filling = self._fillings[ticket]
        began, limit_s = time.monotonic(), order.time_limit_s
        await asyncio.wait([filling], timeout=limit_s)
        if not filling.done():
            late = f"its files did not arrive within its time limit of {limit_s:g} s"
            raise OSError(errno.ETIME, late)
        if error := filling.result():
            number = errno.EIO if isinstance(error, TimeoutError) else error.errno
            raise OSError(number, f"its files did not arrive: {error.strerror}")
        order.time_limit_s = limit_s and limit_s - int(time.monotonic() - began)
        shown = {os.fsdecode(path): it for it in loans for path in it.paths}
        order.loans = tuple((path, it.name * (it.verb == "export")) for path, it in shown.items())
        order.scratch = str(scratch.directory)

    async def _clear_after(self, grant: Grant | None, scratch: Scratch) -> None:
        if grant:
            await self._members.changes.until(lambda: grant.is_spent)
            if pair := self._fillings.pop(grant.ticket, None):
                pair[1].cancel()
                await asyncio.wait([pair[1]])
        await asyncio.to_thread(scratch.delete)

    async def _fill(
        self, scratch: Scratch, start: Start, order: Order, account: Account
    ) -> OSError | None:
        user = order.user
        loans = [it.name for it in start.settings.loans if it.verb == "stage"]
        try:
            lists = {loan: await self._manifest(start, loan, user) for loan in loans}
            entries = await asyncio.to_thread(_merged, _directories(start, order, account), lists)
            await asyncio.to_thread(scratch.lay_out, entries)
            await self._copy(scratch, start, user, _pieces(entries, lists))
            owner = account.credentials[:2] if account.credentials else None
            await asyncio.to_thread(scratch.finish, entries, owner)
        except OSError as error:
            return error
        return None

    async def _block(self, start: Start, loan: str, user: str, digest: bytes) -> bytes:
        upstream = upstream_of(self._node, start.nodes)
        return await self._blocks.get(FetchBlock(start.ticket, loan, digest, upstream), user)

    async def _manifest(self, start: Start, loan: str, user: str) -> list[ManifestEntry]:
        pause_s = PAUSE_S[0]
        while not (contents := await self._blocks.ask_server(loan, user, wire.CONTENTS)):
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, PAUSE_S[1])
        digests = manifest.split(contents)
        if len(digests) > MAX_MANIFEST_BYTES // BLOCK_BYTES:
            raise OSError(errno.E2BIG, f"the list of files is over {MAX_MANIFEST_BYTES} bytes")
        blocks = [await self._block(start, loan, user, digest) for digest in digests]
        return await asyncio.to_thread(manifest.decode, b"".join(blocks))

    async def _copy(
        self, scratch: Scratch, start: Start, user: str, pieces: Iterator[_Piece]
    ) -> None:
        async def work() -> None:
            for loan, entry, offset, digest in pieces:
                block = await self._block(start, loan, user, digest)
                if len(block) != min(BLOCK_BYTES, entry.size - offset):
                    raise OSError(errno.EPROTO, "a block does not have the size of its place")
                await asyncio.to_thread(scratch.write, entry, offset, block)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(BLOCKS_IN_FLIGHT):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def _directories(start: Start, order: Order, account: Account) -> list[ManifestEntry]:
    """What the node may lack: the places of exports, and the job's own directory."""
    paths = [path for it in start.settings.loans if it.verb == "export" for path in it.paths]
    paths.append(os.fsencode(os.path.normpath(os.path.join(account.home, order.directory))))
    return [ManifestEntry(it, stat.S_IFDIR | 0o755, time.time_ns()) for it in paths if is_plain(it)]


def _merged(
    directories: list[ManifestEntry], lists: dict[str, list[ManifestEntry]]
) -> list[ManifestEntry]:
    return manifest.checked([*directories, *(entry for it in lists.values() for entry in it)])


def _pieces(
    entries: list[ManifestEntry], lists: dict[str, list[ManifestEntry]]
) -> Iterator[_Piece]:
    loans = {entry.path: loan for loan, listed in lists.items() for entry in listed}
    for entry in entries:
        for number, digest in enumerate(manifest.split(entry.content) if entry.size else ()):
            yield loans[entry.path], entry, number * BLOCK_BYTES, digest

"""Getting staged blocks. A job's nodes form a binary tree, whose root alone asks the caller."""

import asyncio
import errno
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from uemfs.export import manifest, wire
from uemfs.export.messages import AskExportServer, FetchBlock
from uemfs.export.node.cache import BlockCache
from uemfs.model.resources import Ticket
from uemfs.node.grants.lifecycle import Grants
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.renewal import call_despite_expiry
from uemfs.peer.requests import Caller


class BlockFetcher:
    def __init__(self, mesh: Mesh, grants: Grants, directory: Path, limit: int) -> None:
        self._mesh, self._grants = mesh, grants
        self._directory, self._limit = directory, limit
        self._caches: dict[str, BlockCache] = {}
        # By job as well: two jobs whose trees run opposite ways would wait for each other.
        self._fetching: dict[tuple[Ticket, bytes], asyncio.Task[bytes | OSError]] = {}
        self.tasks = TaskSet()

    def upstream(self, nodes: Sequence[str]) -> tuple[str, ...]:
        """This node's ancestors in the tree of those nodes, nearest first."""
        position, above = nodes.index(self._mesh.name), []
        while position:
            position = (position - 1) // 2
            above.append(nodes[position])
        return tuple(above)

    async def get(self, request: FetchBlock, user: str) -> bytes:
        """A verified block. It comes here once, however many ask."""
        key = request.ticket, request.digest
        if key not in self._fetching:
            self._fetching[key] = self.tasks.start(self._obtain(request, user))
            self._fetching[key].add_done_callback(lambda _: self._fetching.pop(key))
        block = await asyncio.shield(self._fetching[key])
        if isinstance(block, OSError):
            raise OSError(block.errno, block.strerror)
        return block

    async def ask_server(self, name: str, user: str, body: bytes) -> bytes:
        token, _, server = name.partition("@")
        request = AskExportServer(token, body)
        return await call_despite_expiry(self._mesh, server, request, Caller(user))

    async def pass_on(self, request: FetchBlock, origin: Origin) -> bytes:
        grant = await self._grants.find(request.ticket, origin.caller, or_admin=False)
        if grant is None or len(request.digest) != manifest.DIGEST_BYTES:
            raise OSError(errno.ENOENT, f"{self._mesh.name} has no such block of that job")
        return await self.get(request, grant.user)

    async def _obtain(self, request: FetchBlock, user: str) -> bytes | OSError:
        if user not in self._caches:
            self._caches[user] = BlockCache(
                self._directory / f"of-{quote(user, safe='')}", self._limit
            )
        cache = self._caches[user]
        block = await asyncio.to_thread(cache.get, request.digest)
        if block is None:
            try:
                block = await self._fetch(request, user)
            except OSError as error:
                return error
            await asyncio.to_thread(cache.put, request.digest, block)
        return block

    async def _fetch(self, request: FetchBlock, user: str) -> bytes:
        """A node that is away, or sends something else, is passed over."""
        ticket, name, digest = request.ticket, request.loan, request.digest
        for passed, node in enumerate(request.upstream, 1):
            onward = FetchBlock(ticket, name, digest, request.upstream[passed:])
            try:
                block = await self._mesh.call_directly(node, onward, Caller(user))
            except OSError as error:
                if error.errno in (errno.ENOTCONN, errno.ETIMEDOUT, errno.ESTALE):
                    raise  # the export server's, which no other node would be spared
                continue
            if await asyncio.to_thread(manifest.digest_of, block) == digest:
                return block
        block = await self.ask_server(name, user, wire.BLOCK + digest)
        if await asyncio.to_thread(manifest.digest_of, block) != digest:
            raise OSError(errno.EBADMSG, "the caller sent a block that does not fit its digest")
        return block

"""Fills one job's scratch directory: the manifests first, and then every block."""

import asyncio
import errno
import os
import stat
import time
from collections.abc import Iterator

from uemfs.export import manifest, wire
from uemfs.export.manifest import BLOCK_BYTES, MAX_MANIFEST_BYTES, ManifestEntry
from uemfs.export.messages import FetchBlock
from uemfs.export.node.blocks import BlockFetcher
from uemfs.export.node.scratch import Scratch
from uemfs.model.export import is_plain
from uemfs.node.running.accounts import Account
from uemfs.peer.messages.node import Start

BLOCKS_IN_FLIGHT = 8
PAUSE_S = 0.02, 1.0  # the first and the longest, while the export server still reads its files

_Piece = tuple[ManifestEntry, int, bytes]  # a block's file, offset and digest


class Download:
    def __init__(self, blocks: BlockFetcher, start: Start, user: str, scratch: Scratch) -> None:
        self._blocks, self._start, self._user, self._scratch = blocks, start, user, scratch
        self._sources: dict[bytes, str] = {}  # for each path, the name of its export

    async def run(self, directory: str, account: Account) -> OSError | None:
        """The error is returned, since any number of members may wait for it."""
        listed = self._directories(os.path.join(account.home, directory))
        try:
            for export in self._start.settings.loans:
                if export.verb == "stage":
                    staged = await self._manifest(export.name)
                    self._sources.update((entry.path, export.name) for entry in staged)
                    listed += staged
            entries = await asyncio.to_thread(manifest.checked, listed)
            await asyncio.to_thread(self._scratch.lay_out, entries)
            await self._copy(_pieces(entries))
            owner = account.credentials[:2] if account.credentials else None
            await asyncio.to_thread(self._scratch.finish, entries, owner)
        except OSError as error:
            return error
        return None

    def _directories(self, working_directory: str) -> list[ManifestEntry]:
        """What the node may lack: the mount points of exports, and the working directory."""
        exports = self._start.settings.loans
        paths = [path for it in exports if it.verb == "export" for path in it.paths]
        paths.append(os.fsencode(os.path.normpath(working_directory)))
        mode, now_ns = stat.S_IFDIR | 0o755, time.time_ns()
        return [ManifestEntry(path, mode, now_ns) for path in paths if is_plain(path)]

    async def _manifest(self, name: str) -> list[ManifestEntry]:
        pause_s = PAUSE_S[0]
        while not (contents := await self._blocks.ask_server(name, self._user, wire.CONTENTS)):
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, PAUSE_S[1])
        digests = manifest.split(contents)
        if len(digests) > MAX_MANIFEST_BYTES // BLOCK_BYTES:
            raise OSError(errno.E2BIG, f"the list of files is over {MAX_MANIFEST_BYTES} bytes")
        blocks = [await self._block(name, digest) for digest in digests]
        return await asyncio.to_thread(manifest.decode, b"".join(blocks))

    async def _copy(self, pieces: Iterator[_Piece]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(BLOCKS_IN_FLIGHT):
                    group.create_task(self._copy_in_turn(pieces))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _copy_in_turn(self, pieces: Iterator[_Piece]) -> None:
        for entry, offset, digest in pieces:
            block = await self._block(self._sources[entry.path], digest)
            if len(block) != min(BLOCK_BYTES, entry.size - offset):
                raise OSError(errno.EPROTO, "a block has the wrong size for its place in the file")
            await asyncio.to_thread(self._scratch.write, entry, offset, block)

    async def _block(self, name: str, digest: bytes) -> bytes:
        ticket, upstream = self._start.ticket, self._blocks.upstream(self._start.nodes)
        return await self._blocks.get(FetchBlock(ticket, name, digest, upstream), self._user)


def _pieces(entries: list[ManifestEntry]) -> Iterator[_Piece]:
    for entry in entries:
        for number, digest in enumerate(manifest.split(entry.content) if entry.size else ()):
            yield entry, number * BLOCK_BYTES, digest

"""Fetching what a fast reader will want next, so that node, server and reader work at once."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakSet

from uemfs.peer.messages.node import Chunk

PIECE_BYTES = 512 << 10  # with its envelope, it crosses a link in one message
DEPTH = 3
MAX_PIECES = 64  # of all readers together; beyond that, nothing is prefetched

_Piece = asyncio.Task[Chunk | None]
_all: WeakSet[_Piece] = WeakSet()


class ReadAhead:
    def __init__(self, fetch: Callable[[int, int], Awaitable[Chunk]]) -> None:
        self._fetch = fetch
        self._pieces: dict[int, _Piece] = {}  # by offset

    async def take(self, offset: int, count: int) -> Chunk | None:
        """None if it was not prefetched, or that failed. An ordinary read then finds the error."""
        if count < PIECE_BYTES or not (piece := self._pieces.pop(offset, None)):
            self.cancel()
            return None
        chunk = await piece
        return chunk if chunk and chunk.data else None

    def prefetch(self, offset: int, size: int) -> None:
        """Fetch from that offset on, but only bytes that are known to exist."""
        for start in range(offset, size - PIECE_BYTES + 1, PIECE_BYTES)[:DEPTH]:
            if start not in self._pieces and len(_all) < MAX_PIECES:
                self._pieces[start] = asyncio.create_task(self._try(start))
                _all.add(self._pieces[start])

    def cancel(self) -> None:
        while self._pieces:
            self._pieces.popitem()[1].cancel()

    async def _try(self, offset: int) -> Chunk | None:
        try:
            return await self._fetch(offset, PIECE_BYTES)
        except OSError:
            return None

"""The root's `trace` file."""

from uemfs.ninep.files import Access, File, Handle
from uemfs.peer.messages.server import ReadTrace, TraceExtent
from uemfs.tree.kinds import Reader
from uemfs.tree.visit import Visit


class Trace(File):
    """One open sees the lines that there were then, from the oldest that was kept."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    async def open(self, access: Access) -> Handle:
        start, end = await self._visit.ask_top(TraceExtent())

        async def read(offset: int, count: int) -> bytes:
            count = min(count, end - start - offset)
            return await self._visit.ask_top(ReadTrace(start + offset, count)) if count > 0 else b""

        return Reader(read)

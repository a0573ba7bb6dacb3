"""The daemon's ends of a member's spliced pipes."""

import asyncio
import errno
import fcntl
import os
from contextlib import suppress

from uemfs.model.splice import Splice
from uemfs.node.running.process import Process
from uemfs.node.shepherd import wire
from uemfs.node.shepherd.system import F_SETPIPE_SZ
from uemfs.peer.concurrency import Changes

SMALL_PIPE_BYTES = 1 << 16
LARGE_PIPE_BYTES = 1 << 20
PULL_BYTES = 496 << 10  # two of them, with their envelopes, fit one 9P message
PULLS_AT_ONCE = 3


class Pipe:
    def __init__(self, process: Process, splice: Splice) -> None:
        self.splice = splice
        self._process, self._descriptor = process, process.pipes[splice]
        self._loop = asyncio.get_running_loop()
        self._is_small = True

    async def opened(self) -> None:
        """Wait for the shepherd to open the other end, which seems closed until then."""
        while (channel := self._process.channel) and not channel.answered:
            await channel.next_status()

    async def member_ended(self) -> None:
        while channel := self._process.channel:
            await channel.next_status()

    async def read(self) -> bytes:
        while True:
            try:
                data = os.read(self._descriptor, PULL_BYTES)
            except BlockingIOError:
                await self._ready(writing=False)
            else:
                self._grow(len(data))
                return data

    async def write(self, data: memoryview) -> None:
        self._grow(len(data))
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                await self._ready(writing=True)

    async def close(self, fault: str = "") -> None:
        """With a fault, the member is ended without seeing the pipe close."""
        if fault:
            self._process.tell(wire.FAIL, fault)
        else:
            self._process.tell(wire.LET_GO, self.splice.near.descriptor)
        await self.opened()  # its shepherd opens it by number, which must not be another file's
        os.close(self._process.pipes.pop(self.splice))

    def _grow(self, size: int) -> None:
        """Enlarge the pipe only when needed, since Linux limits the large pipes of a user."""
        if self._is_small and size >= SMALL_PIPE_BYTES:
            self._is_small = False
            with suppress(OSError):
                fcntl.fcntl(self._descriptor, F_SETPIPE_SZ, LARGE_PIPE_BYTES)

    async def _ready(self, writing: bool) -> None:
        loop, ready = self._loop, asyncio.Event()
        (loop.add_writer if writing else loop.add_reader)(self._descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(self._descriptor)


class Sender:
    """Keeps each piece until its receiver is past it, so that a pull is safe to repeat."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.is_unwanted = False  # its receiver has hung up or ended
        self.is_cut_short = False  # its member fails for a broken splice, so it has no clean end
        self.changes = Changes()
        self._pieces: dict[int, bytes] = {}
        self._count = self._wanted = 0

    async def pull(self, serial: int) -> bytes:
        self._wanted = max(self._wanted, min(serial + 1, self._count + PULLS_AT_ONCE))
        self._pieces.pop(serial - PULLS_AT_ONCE, None)
        self.changes.notify()
        await self.changes.until(lambda: self._count > serial or self.is_unwanted)
        if serial not in self._pieces:
            raise OSError(errno.ERANGE, "that part of the data is gone")
        if self.is_cut_short and not self._pieces[serial]:
            raise OSError(errno.ENOLINK, "a splice into that job broke")
        return self._pieces[serial]

    async def fill(self) -> None:
        """Read pieces as they are asked for, until cancelled."""
        await self.pipe.opened()
        while await self.changes.until(lambda: self._count < self._wanted):
            self._pieces[self._count] = await self.pipe.read()
            self._count += 1
            self.changes.notify()

    def give_up(self) -> None:
        self.is_unwanted = True
        self.changes.notify()

"""A two-way channel of frames between two daemons, carried by the 9P file `peer/link`.

The daemon that dialled writes its frames to the file, and always has a read waiting for the
other's. That read is answered every two seconds at least, which tells each that the other lives.
"""

import errno
import logging
import os
import struct
from collections import deque
from collections.abc import Callable

import msgspec

from uemfs.ninep import client
from uemfs.ninep.codec import MAX_IO_BYTES
from uemfs.peer.concurrency import Changes, TaskSet
from uemfs.peer.identity import Identity

PATH = "peer/link"
TICK_S = 0.5
HEARTBEAT_TICKS = 4
SILENCE_TICKS = 9  # counted, not timed, so that our own stall is not taken for the other's
MAX_FRAME_BYTES = 128 << 20
MAX_BACKLOG_BYTES = 128 << 20  # for an end that has stopped reading, though it still writes

_LENGTH = struct.Struct("<I")

log = logging.getLogger(__name__)


class Link:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.closed = False
        self.changes = Changes()
        self.on_frame: Callable[[memoryview], None] = lambda frame: None
        self.on_close: list[Callable[[], object]] = []
        # Asked for frames whenever bytes can leave, which then go ahead of those waiting.
        # So changes pile up into one delta, and no answer overtakes the change that it reports.
        self.preface: Callable[[], list[bytes]] | None = None
        self._prefaced = False
        self._incoming = bytearray()
        self._awaited = 0  # the size at which that is a whole frame, if known
        self._waiting: deque[bytearray] = deque()  # frames, in batches that fit a message
        self._backlog = 0
        self._leaving = memoryview(b"")
        self._silent_ticks = 0
        self._stuck_ticks = 0  # with the backlog over its limit, and nothing taken

    def send(self, frame: bytes) -> None:
        """Raises EMSGSIZE, and the link is none the worse."""
        if len(frame) > MAX_FRAME_BYTES:
            raise OSError(
                errno.EMSGSIZE,
                f"a message between daemons may have {MAX_FRAME_BYTES >> 20} MiB,"
                f" and this has {len(frame) >> 20}; ask for less at once",
            )
        size = _LENGTH.size + len(frame)
        if not self.closed:
            if not self._waiting or len(self._waiting[-1]) + size > MAX_IO_BYTES:
                self._waiting.append(bytearray())
            self._waiting[-1] += _LENGTH.pack(len(frame))
            self._waiting[-1] += frame
            self._backlog += size
            self.changes.notify()

    def offer_preface(self) -> None:
        if not self._prefaced:
            self._prefaced = True
            self.changes.notify()

    def tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks >= SILENCE_TICKS:
            self.close("it fell silent")
        self._stuck_ticks += self._backlog > MAX_BACKLOG_BYTES
        if self._stuck_ticks >= SILENCE_TICKS:
            self.close("it does not take what is sent to it")

    def close(self, why: str) -> None:
        if not self.closed:
            log.debug("the link with %s is closed: %s", self.identity.name, why)
            self.closed = True
            self.changes.notify()
            for callback in self.on_close:
                callback()
            self.on_close.clear()

    def _receive(self, data: bytes | bytearray | memoryview) -> None:
        self._silent_ticks = 0
        if self._incoming:
            self._incoming += data
            if len(self._incoming) < self._awaited:
                return
            data, self._incoming = self._incoming, bytearray()
        buffer, start, self._awaited = memoryview(data), 0, 0  # frames are not copied out of it
        while len(buffer) - start >= _LENGTH.size and not self.closed:
            (length,) = _LENGTH.unpack_from(buffer, start)
            end = start + _LENGTH.size + length
            if length > MAX_FRAME_BYTES:
                self.close("it sent a frame that is too long")
            if end > len(buffer):
                self._awaited = end - start
                break
            try:
                if length:
                    self.on_frame(buffer[end - length : end])
            except msgspec.DecodeError as error:
                log.warning("%s sent a malformed frame: %s", self.identity.name, error)
                self.close("it sent a malformed frame")
            start = end
        self._incoming += buffer[start:]

    async def _outgoing(self, count: int) -> memoryview:
        """Up to `count` bytes for the other end, once there are any."""
        while not self._leaving:
            if self.closed:
                raise OSError(errno.EPIPE, "the link is closed")
            batch = self._waiting.popleft() if self._waiting else bytearray()
            self._backlog -= len(batch)
            if self._prefaced and self.preface:
                self._prefaced = False
                batch[:0] = b"".join(_LENGTH.pack(len(it)) + it for it in self.preface())
            if batch:
                self._leaving = memoryview(batch)
            else:
                await self.changes.next()
        self._stuck_ticks = 0
        data, self._leaving = self._leaving[:count], self._leaving[count:] or memoryview(b"")
        return data


class AcceptedLink(Link):
    """The end at the server, driven by the reads and writes of the open file."""

    def __init__(self, identity: Identity) -> None:
        super().__init__(identity)
        self._idle_ticks = 0

    def tick(self) -> None:
        super().tick()
        self._idle_ticks += 1
        if self._idle_ticks == HEARTBEAT_TICKS:
            self.send(b"")  # a heartbeat

    async def read(self, count: int) -> memoryview:
        self._silent_ticks = self._idle_ticks = 0
        return await self._outgoing(count)

    def write(self, data: bytes) -> None:
        self._receive(data)


class DialledLink(Link):
    def __init__(
        self, identity: Identity, connection: client.AsyncConnection, file: client.AsyncFile
    ) -> None:
        super().__init__(identity)
        self._file = file
        tasks = TaskSet()
        tasks.start(self._read())
        tasks.start(self._write())
        self.on_close += [connection.close, tasks.cancel]

    @classmethod
    async def over(cls, connection: client.AsyncConnection, identity: Identity) -> "DialledLink":
        return cls(identity, connection, await connection.open(PATH, os.O_RDWR))

    async def _read(self) -> None:
        try:
            while True:
                self._receive(await self._file.read(0, self._file.max_io))
        except OSError as error:
            self.close(str(error))
        except Exception:
            self.close("a frame could not be handled")
            raise

    async def _write(self) -> None:
        try:
            while True:
                await self._file.write(await self._outgoing(self._file.max_io))
        except OSError as error:
            self.close(str(error))

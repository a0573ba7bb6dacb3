"""The shepherd's ends of a member's standard streams."""

import fcntl
import os
import select

from . import wire

_SMALL_PIPE_BYTES = 1 << 16
_LARGE_PIPE_BYTES = 1 << 20


class Output:
    """Moves one stream from its pipe to its spool, as far as the window allows."""

    def __init__(self, pipe: int, spool: int, window: int) -> None:
        self.pipe = pipe
        self.size = 0
        self.ended = False
        self.blocked = False  # there is more, and no room for it
        self.watched: int | None = None  # the daemon wants to hear of a size beyond this
        self._spool = spool
        self._window = window
        self._limit = window
        self._enlarged = False

    def drop(self, before: int) -> None:
        self._limit = max(self._limit, before + self._window)
        self.blocked = self.blocked and self.size >= self._limit

    def on_ready(self, events: int) -> None:
        if not events & select.POLLIN:
            self.ended = True
        elif self.size >= self._limit:
            self.blocked = True
        elif self._move(self._limit - self.size) >= _SMALL_PIPE_BYTES and not self._enlarged:
            self._enlarged = True  # only now: each user may have only so many large pipes
            try:
                fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
            except OSError:
                return

    def drain(self) -> None:
        """Keep what the ended job left in the pipe, even past the window."""
        left = 0 if self.ended else fcntl.fcntl(self.pipe, fcntl.F_GETPIPE_SZ)
        while left and (moved := self._move(left)):
            left -= moved

    def _move(self, count: int) -> int:
        count = min(count, _LARGE_PIPE_BYTES)
        try:
            moved = os.splice(self.pipe, self._spool, count, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        self.size += moved
        return moved


class Input:
    """Passes on what the daemon feeds, each byte once however often it is sent."""

    def __init__(self, pipe: int | None) -> None:
        self.pipe = pipe
        self.taken = 0
        self.pending = bytearray()
        self._ending = False
        self._broken = pipe is None
        if pipe is not None:
            os.set_blocking(pipe, False)

    @property
    def state(self) -> int:
        if self._broken:
            return wire.INPUT_CLOSED
        if self._ending:
            return wire.INPUT_ENDED
        return wire.INPUT_FULL if self.pending else wire.INPUT_READY

    def feed(self, offset: int, data: bytes, end: bool) -> None:
        if self._broken or self._ending or offset > self.taken:
            return
        fresh = memoryview(data)[self.taken - offset :]
        self._add(fresh, end)
        self.taken += len(fresh)
        self._ending = end
        self.on_ready(select.POLLOUT)

    def _add(self, data: memoryview, end: bool) -> None:
        self.pending += data

    def on_ready(self, events: int) -> None:
        if self.pipe is None:
            return
        try:
            if self.pending:
                del self.pending[: os.write(self.pipe, self.pending)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            events = select.POLLERR
        self._broken = bool(events & select.POLLERR)
        if self._broken or (self._ending and not self.pending):
            os.close(self.pipe)
            self.pipe = None

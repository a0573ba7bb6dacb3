"""The shepherd's ends of a member's standard streams. Its output is written to the spools here."""

import errno
import fcntl
import os
import select

from . import wire
from .order import NO_QUOTA, Order
from .share import DiskShare
from .system import F_GETPIPE_SZ, F_SETPIPE_SZ

_SMALL_PIPE_BYTES = 1 << 16
_LARGE_PIPE_BYTES = 1 << 20


class OutputPipes:
    """A member's spooled streams, within their windows and its user's share of the disk."""

    def __init__(self, order: Order, spools: dict[int, int], share: DiskShare) -> None:
        self.streams: dict[int, OutputPipe] = {}
        self.fault: tuple[str, int] | None = None  # the first cause of losing output, and errno
        self._order = order
        self._spools = spools
        self._share = share

    def open(self, stream: int, pipe: int, kind: "type[OutputPipe] | None" = None) -> None:
        window = NO_QUOTA if stream == wire.REPORTS else self._order.window
        self.streams[stream] = (kind or OutputPipe)(pipe, self._spools[stream], window)

    def on_ready(self, stream: int, events: int) -> None:
        output = self.streams[stream]
        if not events & select.POLLIN:
            output.ended = True
        elif output.is_discarded:
            os.read(output.pipe, _LARGE_PIPE_BYTES)
        else:
            self._take(stream, output.limit - output.size)

    def size(self, stream: int) -> int:
        return self.streams[stream].size if stream in self.streams else 0

    def watch(self, stream: int, beyond: int) -> None:
        if output := self.streams.get(stream):
            output.watched = beyond if output.watched is None else min(output.watched, beyond)

    def drop(self, stream: int, before: int) -> None:
        if output := self.streams.get(stream):
            held = output.held
            output.drop(before)
            self._count(stream, output.held - held)
            for each in self.streams.values():
                each.blocked = each.size >= each.limit and each.blocked

    def check(self) -> None:
        """Give up on a stream that waits for room which no reader can make."""
        for output in self.streams.values():
            if not output.blocked:
                continue
            if output.size >= output.limit:
                if not self._order.transient:
                    self._give_up(output, wire.PAST_QUOTA % self._order.quota)
            elif not self._may_be_read():
                self._give_up(output, self._share.refusal())

    def drain(self) -> None:
        """Keep what the ended member left in its pipes; if it is transient, past any limit."""
        for stream, output in self.streams.items():
            end = output.size if output.ended else output.size + output.capacity()
            while output.size < end and not output.is_discarded and output.has_more():
                room = end - output.size
                if self._order.transient and (self._share.held or self._share.room()):
                    self._take(stream, room, is_checked=False)
                else:
                    self._take(stream, min(room, output.limit - output.size))
                    self.check()

    def _take(self, stream: int, room: int, is_checked: bool = True) -> None:
        output = self.streams[stream]
        held = output.held
        try:
            allowed = self._share.room()
            # A task engine keeps to the share by itself, so that each task's output stays whole.
            if is_checked and not self._order.slots:
                room = min(room, allowed)
            output.blocked = room <= 0
            if room > 0:
                output.take(room)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = "the node's disk is full" if is_full else str(error.strerror)
            self._give_up(output, cause, error.errno or 0)
        self._count(stream, output.held - held)

    def _count(self, stream: int, change: int) -> None:
        if stream != wire.REPORTS:
            self._share.add(change)

    def _may_be_read(self) -> bool:
        """A reader that waits for more has dropped all that it can."""
        return self._order.transient and any(
            it.held and (it.watched is None or it.watched < it.size) for it in self.streams.values()
        )

    def _give_up(self, output: "OutputPipe", cause: str, number: int = 0) -> None:
        output.blocked, output.is_discarded = False, True
        self.fault = self.fault or (f"{wire.OUTPUT_LOST}: {cause}", number)


class OutputPipe:
    """Moves one stream from its pipe to its spool."""

    def __init__(self, pipe: int, spool: int, window: int) -> None:
        self.pipe = pipe
        self.size = 0
        self.limit = window
        self.ended = False
        self.blocked = False  # there is more, and no room for it
        self.is_discarded = False  # the rest is read only so that the program can clean up
        self.watched: int | None = None  # the daemon wants to hear of a size beyond this
        self._spool = spool
        self._window = window
        self._dropped = 0
        self._enlarged = False

    @property
    def held(self) -> int:
        return max(self.size - self._dropped, 0)

    def drop(self, before: int) -> None:
        self._dropped = max(self._dropped, before)
        self.limit = self._dropped + self._window

    def take(self, count: int) -> None:
        if self._move(count) >= _SMALL_PIPE_BYTES and not self._enlarged:
            self._enlarged = True  # only now: each user may have only so many large pipes
            try:
                fcntl.fcntl(self.pipe, F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
            except OSError:
                return

    def has_more(self) -> bool:
        poll = select.poll()
        poll.register(self.pipe, select.POLLIN)
        return any(events & select.POLLIN for _, events in poll.poll(0))

    def capacity(self) -> int:
        return fcntl.fcntl(self.pipe, F_GETPIPE_SZ)

    def _move(self, count: int) -> int:
        count = min(count, _LARGE_PIPE_BYTES)
        try:
            moved = os.splice(self.pipe, self._spool, count, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        self.size += moved
        return moved


class InputPipe:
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

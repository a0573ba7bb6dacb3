"""From a member's output to the next stage. The sender closes its targets when it is done.

Each function returns False if it was cut off: there was output, and nobody left to read it.
"""

import fcntl
import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from uemfs.node.shepherd.system import F_SETPIPE_SZ
from uemfs.push.records import Cutter, Format, RecordBatch

READ_BYTES = 1 << 19
MAX_BACKLOG_BYTES = 8 << 20  # that a hash pipe keeps for slow members before it waits

_WARM_UP = 16  # shares for each member before they are as large as a whole read


def relay(source: int, target: int) -> bool:
    """Pass the bytes on uncopied. Unlike a plain pipe, it can tell that the reader left."""
    waiting = select.poll()
    waiting.register(source, select.POLLIN)
    try:
        while waiting.poll()[0][1] & select.POLLIN:
            os.splice(source, target, READ_BYTES)
    except BrokenPipeError:
        return False
    os.close(target)
    return True


def round_robin(source: int, targets: list[int], format: Format) -> bool:
    """Each record goes to a member that is ready for more, and these take turns."""
    everyone = [_Destination(it) for it in targets]
    turns, sent = deque(everyone), 0
    for target in targets:
        _enlarge(target)

    def distribute(batch: RecordBatch) -> None:
        nonlocal sent
        ready = [it for it in turns if it.is_idle]
        # Even a few records are spread over all; a long stream goes in few large writes.
        size = max(-(-len(batch.data) // len(ready)), sent // (_WARM_UP * len(everyone)))
        sent += len(batch.data)
        for target, share in zip(ready, batch.shares(size), strict=False):
            target.send(share)
            turns.remove(target)
            turns.append(target)

    return _pump(source, everyone, format, distribute, lambda: any(it.is_idle for it in everyone))


def by_hash(source: int, targets: list[int], format: Format, back_link: int | None = None) -> bool:
    """Each record goes to the member that its key picks.

    A member that gets no records never learns that its reader has left. So it also counts as
    being cut off if one member has left, and the `back_link` has ended.
    """
    everyone = [_Destination(it) for it in targets]

    def distribute(batch: RecordBatch) -> None:
        for target, share in zip(everyone, format.partition(batch, len(everyone)), strict=True):
            target.send(share)

    def has_room() -> bool:
        return sum(len(it.backlog) for it in everyone) < MAX_BACKLOG_BYTES

    return _pump(source, everyone, format, distribute, has_room, back_link)


class _Destination:
    """Never blocks. What is sent to a member that has left is dropped."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.backlog = bytearray()
        self.is_open = True

    @property
    def is_idle(self) -> bool:
        return self.is_open and not self.backlog

    def send(self, data: bytes) -> None:
        written = self._write(data) if data and self.is_idle else 0
        if self.is_open:
            self.backlog += memoryview(data)[written:]

    def flush(self) -> None:
        del self.backlog[: self._write(self.backlog)]

    def close(self) -> None:
        os.close(self.descriptor)
        self.is_open = False

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return os.write(self.descriptor, data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            self.close()
            return len(data)


def _enlarge(pipe: int) -> None:
    """So that two whole reads fit. It is refused to a user who has many large pipes."""
    with suppress(OSError):
        fcntl.fcntl(pipe, F_SETPIPE_SZ, 2 * READ_BYTES)


def _pump(
    source: int,
    targets: list[_Destination],
    format: Format,
    distribute: Callable[[RecordBatch], None],
    has_room: Callable[[], bool],
    back_link: int | None = None,
) -> bool:
    cutter, has_ended = Cutter(format), False
    _enlarge(source)
    while any(it.is_open for it in targets):
        waiting = select.poll()
        behind = {it.descriptor: it for it in targets if it.backlog}
        for descriptor in behind:
            waiting.register(descriptor, select.POLLOUT)
        if not has_ended and has_room():
            waiting.register(source, select.POLLIN)
        if not has_ended and back_link is not None and not all(it.is_open for it in targets):
            waiting.register(back_link, select.POLLIN)
        for descriptor, _ in waiting.poll():
            if descriptor == back_link:
                return False
            if descriptor != source:
                behind[descriptor].flush()
                continue
            chunk = os.read(source, READ_BYTES)
            has_ended = not chunk
            if batch := cutter.feed(chunk):
                distribute(batch)
        for target in targets if has_ended else ():
            if target.is_idle:  # at once, so that a slow member holds back no other's end
                target.close()
    return has_ended

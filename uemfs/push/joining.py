"""From several members' output to one member's input. Raises BrokenPipeError if that is closed."""

import os
import select
from collections.abc import Iterator
from io import BufferedWriter

from uemfs.push.records import Cutter, Format
from uemfs.push.sending import READ_BYTES

STARVED_MS = 10  # how long a merge waits for one member before it lets the others go on


def gather(sources: list[int], sink: BufferedWriter, format: Format) -> None:
    """Whole records, as they come. One that lacks its end comes last, as in a single stream."""
    cutters = {source: Cutter(format) for source in sources}
    unterminated = []
    waiting = select.poll()
    for source in sources:
        waiting.register(source, select.POLLIN)
    while cutters:
        for source, _ in waiting.poll():
            chunk = os.read(source, READ_BYTES)
            batch = cutters[source].feed(chunk)
            if batch and batch.is_terminated:
                sink.write(batch.data)
            elif batch:
                unterminated.append(batch.data)
            if not chunk:
                waiting.unregister(source)
                del cutters[source]
        sink.flush()
    sink.write(format.end.join(unterminated))
    sink.flush()


def merge(sources: list[int], sink: BufferedWriter, format: Format) -> None:
    """As the record module sees fit.

    While it waits for one member, the others' output is kept on disk. Were they left to block,
    a hash pipe before them would block too, and the awaited member would wait for it.
    """
    assert format.merge
    everyone = [_Source(it) for it in sources]

    def records_of(source: _Source) -> Iterator[bytes]:
        cutter = Cutter(format)
        while True:
            if not source.is_ready(0):
                sink.flush()
                _await(source, everyone)
            chunk = source.read()
            if batch := cutter.feed(chunk):
                yield from batch.records() if batch.is_terminated else [batch.data + format.end]
            if not chunk:
                return

    sink.writelines(format.merge([records_of(it) for it in everyone]))
    sink.flush()


class _Source:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.has_ended = False
        self._waiting = select.poll()
        self._waiting.register(descriptor, select.POLLIN)
        self._file: int | None = None
        self._start = self._end = 0  # of what the file keeps

    def is_ready(self, within_ms: int) -> bool:
        return self._start < self._end or bool(self._waiting.poll(within_ms))

    def read(self) -> bytes:
        if self._file is None or self._start == self._end:
            return os.read(self.descriptor, READ_BYTES)
        chunk = os.pread(self._file, READ_BYTES, self._start)
        self._start += len(chunk)
        if self._start == self._end:
            os.close(self._file)
            self._file, self._start, self._end = None, 0, 0
        return chunk

    def spill(self) -> None:
        chunk = os.read(self.descriptor, READ_BYTES)
        self.has_ended = not chunk
        if chunk and self._file is None:
            from tempfile import TemporaryFile  # slow to import, and seldom needed

            with TemporaryFile() as file:
                self._file = os.dup(file.fileno())
        while chunk and self._file is not None:
            written = os.write(self._file, chunk)
            chunk, self._end = chunk[written:], self._end + written


def _await(awaited: _Source, everyone: list[_Source]) -> None:
    if awaited.is_ready(STARVED_MS):
        return
    flowing = {it.descriptor: it for it in everyone if not it.has_ended}
    waiting = select.poll()
    for descriptor in flowing:
        waiting.register(descriptor, select.POLLIN)
    while awaited.descriptor not in (ready := dict(waiting.poll())):
        for descriptor in ready:
            flowing[descriptor].spill()
            if flowing[descriptor].has_ended:
                waiting.unregister(descriptor)

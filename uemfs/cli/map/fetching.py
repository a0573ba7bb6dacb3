"""Taking each task's output out of a job's merged stream."""

import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import cache, partial

from uemfs.cli.map.spill_file import Extent, SpillFile
from uemfs.client.background import in_background
from uemfs.client.session import Session

_HELD_BYTES = 16 << 20  # more goes through a temporary file


class Fetcher:
    """It always asks for the next chunk, since that is what lets the nodes drop the last."""

    def __init__(self, session: Session, path: str) -> None:
        self._file = cache(partial(session.open, path, os.O_RDONLY, insist=True))
        self._offset = 0  # of what has been asked for
        self._held = memoryview(b"")
        self._next = self._ask()

    def take(self, count: int) -> Iterable[bytes] | OSError:
        """The next task's output, once all of it is here; or why some of it is gone."""
        end = self._offset - len(self._held) + count
        try:
            if count <= _HELD_BYTES:
                return list(self._chunks(count))
            spill = SpillFile()
            return _read_once(spill, spill.put(self._chunks(count)))
        except OSError as error:
            if error.errno != errno.EIO or error.filename:
                raise
            self._offset = end
            self._next = self._ask()
            return error

    def _chunks(self, count: int) -> Iterator[bytes]:
        while count:
            held = self._held or self._receive()
            chunk, self._held = bytes(held[:count]), held[count:]
            count -= len(chunk)
            yield chunk

    def _ask(self) -> Future[bytes]:
        offset = self._offset
        return in_background(lambda: self._file().read(offset, self._file().max_io))

    def _receive(self) -> memoryview:
        if not (chunk := self._next.result()):
            raise OSError(errno.EIO, "the job's output ends before this part")
        self._offset += len(chunk)
        self._next = self._ask()
        return memoryview(chunk)


def _read_once(spill: SpillFile, extent: Extent) -> Iterator[bytes]:
    with closing(spill):
        yield from spill.get(extent)

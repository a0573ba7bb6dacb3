"""Bytes put aside on disk, so that memory does not grow with the input or the output."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from uemfs.cli.streams import write_error

_CHUNK_BYTES = 1 << 20


class Extent(NamedTuple):
    start: int
    end: int


class SpillFile:
    """Threads may share one. Without a file it is temporary."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._name = file.name if file else f"a temporary file in {tempfile.gettempdir()}"
        self._remedy = "" if file else "; set TMPDIR to a directory with more room"
        self._file = file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = os.fstat(self._file.fileno()).st_size

    def put(self, chunks: Iterable[bytes]) -> Extent:
        """All of them or, if that fails, none."""
        with self._lock:
            start = end = self.size
            try:
                for chunk in chunks:
                    end = self._write(chunk, end)
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(start)
                raise
            self.size = end
        return Extent(start, end)

    def get(self, extent: Extent) -> Iterator[bytes]:
        for start in range(*extent, _CHUNK_BYTES):
            yield os.pread(self._file.fileno(), min(_CHUNK_BYTES, extent.end - start), start)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _write(self, chunk: bytes, position: int) -> int:
        rest = memoryview(chunk)
        try:
            while rest:
                count = os.pwrite(self._file.fileno(), rest, position)
                rest, position = rest[count:], position + count
        except OSError as error:
            named = write_error(error, self._file.fileno())
            raise OSError(named.errno, f"{named.strerror}{self._remedy}", self._name) from None
        return position

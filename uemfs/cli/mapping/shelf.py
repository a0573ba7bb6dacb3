"""Bytes put aside on disk, so that memory does not grow with the input or the output."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

_CHUNK_BYTES = 1 << 20


class Extent(NamedTuple):
    start: int
    end: int


class Shelf:
    """One thread may put while others get."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or tempfile.TemporaryFile()  # noqa: SIM115
        self.size = self._file.seek(0, os.SEEK_END)

    def put(self, chunks: Iterable[bytes]) -> Extent:
        start = self.size
        self.size += sum(map(self._file.write, chunks))
        self._file.flush()
        return Extent(start, self.size)

    def get(self, extent: Extent) -> Iterator[bytes]:
        for start in range(*extent, _CHUNK_BYTES):
            yield os.pread(self._file.fileno(), min(_CHUNK_BYTES, extent.end - start), start)

    def close(self) -> None:
        self._file.close()

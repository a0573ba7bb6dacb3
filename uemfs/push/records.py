"""What a record is, and cutting a stream into whole ones wherever its reads happen to end."""

import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import NamedTuple
from zlib import crc32

GROUP = "uemfs.records"
MAX_RECORD_BYTES = 64 << 20

Merge = Callable[[list[Iterator[bytes]]], Iterable[bytes]]


class RecordError(Exception):
    """The stream or the record module is at fault."""


class Records(NamedTuple):
    """How records were asked for; plain data, which goes to the nodes."""

    module: str = "uemfs.push.formats.lines"  # its name, or the path that `source` came from
    source: str | None = None
    null: bool = False
    field: int = 1  # the key; 0 is the whole record
    delimiter: str | None = None  # of fields; None is any run of blanks

    def load(self) -> ModuleType:
        if self.source is None:
            return import_module(self.module)
        module = sys.modules["_uemfs_records"] = ModuleType("_uemfs_records")
        module.__file__ = self.module
        exec(compile(self.source, self.module, "exec"), vars(module))
        return module


class Format:
    """A record module, with a default for each part that it lacks."""

    def __init__(self, asked: Records) -> None:
        module = asked.load()
        if not vars(module).keys() & {"END", "cut", "key", "merge"}:
            raise RecordError("it defines none of END, cut, key and merge")
        self.end: bytes = getattr(module, "END", b"\n") if not asked.null else b"\0"
        if not isinstance(self.end, bytes) or len(self.end) != 1:
            raise RecordError("END must be one byte, such as b';'; for more, define cut")
        self.cut: Callable[[bytes, bool], Iterable[bytes]] | None = getattr(module, "cut", None)
        self.merge: Merge | None = getattr(module, "merge", None)
        self.key: Callable[[bytes], bytes | str] | None = getattr(module, "key", None)
        self._field = asked.field
        self._delimiter = asked.delimiter and asked.delimiter.encode(errors="surrogateescape")

    def partition(self, batch: "RecordBatch", count: int) -> list[bytes]:
        """The records for each of `count` members. A key goes the same way on every node."""
        if self.key or self.cut:
            records, glue = batch.records(), b""
            keys = map(self._own_key, records) if self.key else self._fields(records)
        else:  # twice as quick, for leaving the ends off
            records, glue = batch.data.removesuffix(self.end).split(self.end), self.end
            keys = self._fields(records)
        shares: list[list[bytes]] = [[] for _ in range(count)]
        for record, number in zip(records, map(crc32, keys), strict=True):
            shares[number % count].append(record)
        ending = glue if batch.is_terminated else b""
        return [glue.join(share) + ending if share else b"" for share in shares]

    def _own_key(self, record: bytes) -> bytes:
        assert self.key
        key = self.key(record if self.cut or record.endswith(self.end) else record + self.end)
        return key if isinstance(key, bytes) else str(key).encode(errors="surrogateescape")

    def _fields(self, records: list[bytes]) -> Iterable[bytes]:
        if not (field := self._field):
            return records
        rows = (record.split(self._delimiter or None, field) for record in records)
        return (row[field - 1] if len(row) >= field else b"" for row in rows)


class RecordBatch:
    """Whole records, or else a stream's last one that lacks its end."""

    def __init__(self, data: bytes, end: bytes, cut: list[bytes] | None = None) -> None:
        self.data, self._end, self._cut = data, end, cut
        self.is_terminated = cut is not None or data.endswith(end)

    def records(self) -> list[bytes]:
        if self._cut is not None:
            return self._cut
        *whole, last = self.data.split(self._end)
        return [record + self._end for record in whole] + ([last] if last else [])

    def shares(self, size: int) -> Iterator[bytes]:
        """Runs of records, each of `size` bytes or just over, but for the last."""
        data, start = self.data, 0
        if self._cut is None:
            while start < len(data):
                end = data.find(self._end, start + size - 1) + 1 or len(data)
                yield data[start:end]
                start = end
            return
        end = 0
        for record in self._cut:
            end += len(record)
            if end - start >= size or end == len(data):
                yield data[start:end]
                start = end


class Cutter:
    """Keeps the start of a record until its rest has come."""

    def __init__(self, format: Format) -> None:
        self._end, self._cut = format.end, format.cut
        self._begun = bytearray()

    def feed(self, chunk: bytes) -> RecordBatch | None:
        """An empty chunk ends the stream."""
        records = None
        if self._cut:
            data = bytes(self._begun) + chunk
            records = list(filter(None, self._cut(data, not chunk))) if data else []
            whole = b"".join(records)
            if not data.startswith(whole):
                raise RecordError("cut must yield the data piece by piece, leaving nothing out")
            self._begun[:] = data[len(whole) :]
            if self._begun and not chunk:
                raise RecordError(f"the stream ends {len(self._begun)} bytes into a record")
        elif (size := chunk.rfind(self._end) + 1) or not chunk:
            whole = b"".join((self._begun, memoryview(chunk)[:size]))
            self._begun[:] = chunk[size:]
        else:
            whole = b""
            self._begun += chunk
        if len(self._begun) > MAX_RECORD_BYTES:
            raise RecordError(
                f"a record may have {MAX_RECORD_BYTES >> 20} MiB; if these are not lines,"
                " give --null or --records"
            )
        return RecordBatch(whole, self._end, records) if whole else None

"""The `trace` file: the latest lines from this server and all beneath it, within a quota."""

import errno
import logging
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from uemfs.model import trace
from uemfs.model.record import Patch, ServerRecord
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.server import ReadTrace, TraceExtent
from uemfs.registry.index import Index
from uemfs.registry.lines import MAX_READ_BYTES, LineFile

SEGMENTS = 8  # that fill the quota; the oldest is deleted whole

log = logging.getLogger(__name__)


class TraceArchive:
    """Each segment is named by the offset of its first byte, which deleting others leaves alone."""

    def __init__(self, index: Index, directory: Path, quota: int) -> None:
        self.quota = quota
        self._directory = directory
        directory.mkdir(mode=0o700, exist_ok=True)
        stems = (path.stem for path in directory.glob("*.jsonl"))
        self._starts = sorted(int(stem) for stem in stems if stem.isdecimal()) or [0]
        self._last = LineFile(self._path(self._starts[-1]))
        self._heading_bytes = 0
        self._cpus: dict[str, int] = {}  # that each node offers
        self._is_failing = False
        self.append([])
        index.on_record.append(self._server_changed)
        for name, record in index.records.items():
            self._server_changed(record, Patch(name, whole=True))

    def append(self, lines: list[bytes]) -> None:
        try:
            if self._last.size - self._heading_bytes > self.quota // SEGMENTS:
                self._begin_segment()
            if lines and self.quota:
                self._last.append(lines)
            while len(self._starts) > 1 and self._end - self._starts[0] > self.quota:
                self._path(self._starts.pop(0)).unlink(missing_ok=True)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                log.warning("lines of the trace are being lost: %s", error.strerror)
            self._is_failing = True

    def close(self) -> None:
        self._last.close()

    @property
    def _end(self) -> int:
        return self._starts[-1] + self._last.size

    def _path(self, start: int) -> Path:
        return self._directory / f"{start:016}.jsonl"

    def _begin_segment(self) -> None:
        """It repeats the nodes, since it will be the oldest one day."""
        if self._last.is_torn:
            self._last.append([])
        following = LineFile(self._path(self._end))
        self._starts.append(self._end)
        self._last.close()
        self._last = following
        following.append(_node_line(name, cpus) for name, cpus in self._cpus.items() if cpus)
        self._heading_bytes = following.size

    def _server_changed(self, record: ServerRecord, patch: Patch) -> None:
        """Every level sees these changes in its own index, so they are not passed on."""
        if self.quota and (patch.whole or "state" in patch.info or "cpus" in patch.info):
            cpus = 0 if record.state == "down" else record.total("cpus")
            if record.is_node and self._cpus.get(record.name) != cpus:
                self._cpus[record.name] = cpus
                self.append([_node_line(record.name, cpus)])

    async def extent(self, request: TraceExtent, origin: Origin) -> tuple[int, int]:
        return self._starts[0], self._end

    async def read(self, request: ReadTrace, origin: Origin) -> bytes:
        """A segment that somebody has deleted or cut reads as empty lines."""
        if request.offset < self._starts[0]:
            raise OSError(
                errno.ERANGE,
                "that part of the trace was dropped while you read it;"
                " read it again, or raise `trace_quota`",
            )
        start = max(it for it in self._starts if it <= request.offset)
        stop = min((it for it in self._starts if it > start), default=self._end)
        count, data = max(min(request.count, stop - request.offset, MAX_READ_BYTES), 0), b""
        with suppress(FileNotFoundError), self._path(start).open("rb", buffering=0) as file:
            file.seek(request.offset - start)
            data = file.read(count)
        return data.ljust(count, b"\n")


def _node_line(name: str, cpus: int) -> bytes:
    line = trace.NodeLine(trace.FORMAT, name, round(time.time(), 3), cpus)
    return msgspec.json.encode(line) + b"\n"

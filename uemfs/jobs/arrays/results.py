"""What an array keeps of its elements' ends: the counts, and the texts that a task list has."""

import signal
from collections.abc import Iterator

from uemfs.jobs.arrays.store import ArrayStore, ElementRow
from uemfs.jobs.job import HomeJob
from uemfs.model.indexes import Indexes
from uemfs.model.job import JobState
from uemfs.model.outcome import SIGNALLED
from uemfs.model.units import format_number
from uemfs.peer.messages.home import Piece
from uemfs.peer.messages.node import PIECE_BYTES, Member, Stream
from uemfs.peer.pacing import in_slices

KILLED = SIGNALLED + signal.SIGTERM
FORGOTTEN_AT_ONCE = 5000

_STREAMS: tuple[Stream, ...] = "stdout", "stderr"


class ArrayResults:
    def __init__(self, array: HomeJob, indexes: Indexes) -> None:
        self._number, self._indexes, self._jobs = array.number, indexes, array.context.store
        self.store = ArrayStore(self._jobs.database, array.number)
        self.done, self.failed = self.store.counts()
        self.sizes: dict[str, int] = {it: self.store.size(it) for it in ("results", "details")}
        self.sizes |= {it: self._jobs.merged_size(array.number, it) for it in _STREAMS}
        self._failures: bytes | None = None

    def note(self, row: ElementRow, element: JobState | None) -> None:
        """It has ended. With no state, it was released before that could be noted."""
        if element and element.outcome:  # a program that is killed may still exit with 0
            status = element.outcome.exit or KILLED * (element.outcome.state != "done")
        else:
            status = 0 if self._jobs.releases.has_succeeded(row.number) else KILLED
        sizes, statements = dict(self.sizes), [self.store.setting_status(row.number, status)]
        for stream in _STREAMS if element else ():
            assert element
            pieces = list(_pieces(element, stream, sizes[stream]))
            sizes[stream] += sum(it.size for it in pieces)
            statements += self._jobs.adding_pieces(self._number, stream, pieces)
        written = " ".join(str(sizes[it] - self.sizes[it]) for it in _STREAMS)
        head, (started, seconds, node) = f"{self._indexes.at(row.position)} {status}", _run(element)
        lines = {"results": f"{seconds} {node}", "details": f"{started} {seconds} {written}"}
        for name, rest in lines.items():
            line = f"{head} {rest}\n".encode()
            sizes[name] += len(line)
            statements.append(self.store.adding_line(name, sizes[name], line))
        self._jobs.database.write_all(statements)
        self.sizes = sizes
        self._count(status, 1)

    def reopen(self, row: ElementRow) -> None:
        """That element's job is to run again."""
        assert row.status is not None
        self._jobs.database.write_all([self.store.setting_status(row.number, None)])
        self._count(row.status, -1)

    def forget(self, only_failed: bool, first: int) -> None:
        """Have the next few that have ended, from that position on, run again as new jobs."""
        self.store.forget_ended(only_failed, first, first + FORGOTTEN_AT_ONCE)
        self._failures = None

    def recount(self) -> None:
        self.done, self.failed = self.store.counts()

    async def failures(self) -> bytes:
        """The indexes that have not succeeded, one on each line."""
        if self._failures is None:
            indexes, parts, position = self._indexes, list[bytes](), 0

            def skip_to(stop: int) -> Iterator[range]:
                return (range(it, min(it + 1000, stop)) for it in range(position, stop, 1000))

            def gaps() -> Iterator[range]:
                nonlocal position
                for rows in self.store.batches():
                    for row in (it for it in rows if it.status == 0):
                        yield from skip_to(row.position)
                        position = row.position + 1
                    yield range(0)
                yield from skip_to(len(indexes))

            async for gap in in_slices(gaps()):
                parts.append(b"".join(b"%d\n" % indexes.at(it) for it in gap))
            self._failures = b"".join(parts)
        return self._failures

    def _count(self, status: int, change: int) -> None:
        self.done += change * (status == 0)
        self.failed += change * (status != 0)
        self._failures = None


def _run(element: JobState | None) -> tuple[str, str, str]:
    """Its start, its seconds and its first node."""
    attempt = element.attempt if element else None
    if not (element and attempt and attempt.started_at and element.ended_at):
        return "0", "0", "-"
    seconds = max(element.ended_at - attempt.started_at, 0)
    return format_number(attempt.started_at), format_number(seconds), attempt.nodes[0]


def _pieces(element: JobState, stream: Stream, position: int) -> Iterator[Piece]:
    """Each member's whole output in its last attempt."""
    attempt = element.attempt
    for rank, outcome in sorted(attempt.outcomes.items()) if attempt else ():
        assert attempt
        member, size = Member(attempt.node_of(rank), attempt.ticket, rank), outcome.size_of(stream)
        for start in range(0, size, PIECE_BYTES):
            end = min(start + PIECE_BYTES, size)
            yield Piece(member, start, end, position + start, end - start)
        position += size

"""Letting nodes drop the output of a transient list: what has been read, and what never will be.

The output of a task that is tried again stays between the pieces, and counts against the quota.
"""

import asyncio
import errno

from uemfs.jobs.job import HomeJob
from uemfs.jobs.tasks.ledger import TaskLedger
from uemfs.jobs.tasks.state import WorkerState
from uemfs.jobs.tasks.store import MAX_PIECES
from uemfs.peer.concurrency import RETRY_S
from uemfs.peer.messages.node import DropOutput, Member, Stream


class Dropper:
    """A part of a job (see `HomeJob.part`), one for each stream."""

    def __init__(self, job: HomeJob, stream: Stream) -> None:
        self._job, self._stream = job, stream
        self._read = 0  # of the merged stream
        self._wanted: dict[Member, int] = {}
        self._telling: set[Member] = set()

    def drop(self, ledger: TaskLedger, read: int = 0) -> None:
        """All before `read` has reached its reader."""
        self._read = max(self._read, read)
        unread = ledger.pieces(self._stream, self._read)
        ends = {piece.member: piece.start for piece in reversed(unread)}
        if len(unread) < MAX_PIECES:  # so the other workers have nothing unread
            ends = {it.member: it.end_of(self._stream) for it in ledger.workers} | ends
        for member, end in ends.items():
            if end > self._wanted.get(member, 0):
                self._wanted[member] = end
                if member not in self._telling:
                    self._telling.add(member)
                    self._job.tasks.start(self._tell(member))

    def has_dropped(self, worker: WorkerState) -> bool:
        """Whether all that it has reported so far has been read, or never will be."""
        return self._wanted.get(worker.member, 0) >= worker.end_of(self._stream)

    async def _tell(self, member: Member) -> None:
        """A worker at its quota reports nothing more, so it must be told this."""
        job, told = self._job, 0
        while (end := self._wanted[member]) > told:
            try:
                request = DropOutput(member, self._stream, end)
                await job.context.mesh.call(member.node, request, job.owner)
                told = end
            except OSError as error:
                if error.errno != errno.EHOSTDOWN or not self._is_running(member):
                    break
                await asyncio.sleep(RETRY_S)
        self._telling.discard(member)

    def _is_running(self, member: Member) -> bool:
        attempt = self._job.state.attempt
        is_its = attempt and attempt.has_had(member.node, member.ticket)
        return bool(attempt and is_its and member.rank not in attempt.outcomes)

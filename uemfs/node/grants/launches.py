"""Reserving and starting a one-node job for one message, `Launch`.

A home whose `Launch` went unanswered asks `again`. To say that nothing has started, this node
must be sure that nothing has, and that nothing will. The first holds if its era is the same,
since each start is stored before the spawn. For the second it stores the ticket as refused.
"""

import asyncio
import errno
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from uemfs.model.names import home_of, number_of
from uemfs.model.resources import Ticket
from uemfs.node.grants.environments import EnvironmentCache
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants, StartHook
from uemfs.node.grants.preemption import Preemption
from uemfs.node.grants.reports import Reports
from uemfs.peer.messages import launch
from uemfs.peer.messages.launch import SMALL_OUTPUT_BYTES, Launch, Launched
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.pacing import wake
from uemfs.peer.requests import Caller
from uemfs.store.database import Database

KEPT_REFUSALS = 100_000  # one matters only while the `Launch` that it refuses may be on its way

_Clearing = Callable[[], Awaitable[None]]  # returns once whatever borrowed idle CPUs has left them


class Launches:
    def __init__(
        self,
        grants: Grants,
        reports: Reports,
        preemption: Preemption,
        environments: EnvironmentCache,
        own_record: OwnRecord,
        database: Database,
    ) -> None:
        self._grants, self._reports, self._preemption = grants, reports, preemption
        self._environments, self._own_record, self._database = environments, own_record, database
        database.write("CREATE TABLE IF NOT EXISTS refused (ticket TEXT UNIQUE)")
        rows = database.read("SELECT ticket FROM refused ORDER BY rowid")
        self._refused = dict.fromkeys(ticket for (ticket,) in rows)

    async def launch(
        self, request: Launch, hooks: Sequence[StartHook], clear_cpus: _Clearing
    ) -> Launched:
        start, want = request.start, request.reserve.want
        if start.ticket in self._grants.unsettled:
            raise OSError(errno.EEXIST, f"{start.ticket} has been sent before")
        inherited = self._environments.complete(want.user, start.inherited)
        if inherited is None:
            return Launched(lacks_environment=True)
        start = replace(start, inherited=inherited)
        try:
            if not self._may_start(request) or not await self._preemption.make_room(want):
                return Launched()
            await clear_cpus()
            if not self._may_start(request):  # its home may have asked again meanwhile
                return Launched()
            grant = await self._grants.launch(request.reserve, start, hooks)
            return await self._answer(grant, request) if grant else Launched()
        finally:
            self._grants.resources.flush()

    async def look_up(self, request: Launch, caller: Caller) -> Launched:
        """What became of a `Launch` that went unanswered."""
        ticket, grants = request.reserve.ticket, self._grants
        grant = await grants.find(ticket, caller, or_admin=False)
        if grant and grant.started:
            grants.report_again(grant)
            return Launched(grant.record.amounts)
        if str(ticket) in self._refused:
            return Launched()
        number = number_of(ticket.job)
        for _, past in grants.records.starts.among(home_of(ticket.job), number, number + 1):
            if past.ticket == ticket and not grant:  # with a grant, the start has been undone
                return Launched(past.amounts)
        if request.era != self._database.era:
            cause = "has restarted or lost its records, and cannot tell whether it had started"
            raise OSError(errno.ENOENT, f"{self._own_record.name} {cause}")
        self._refuse(ticket)
        if grant:
            grants.discard(grant)
        return Launched()

    def _may_start(self, request: Launch) -> bool:
        """In another era, its refusal may have been lost."""
        is_refused = self._refused and str(request.reserve.ticket) in self._refused
        return request.era == self._database.era and not is_refused

    def _refuse(self, ticket: Ticket) -> None:
        self._database.write_all(
            [
                ("INSERT INTO refused VALUES (?)", (str(ticket),)),
                ("DELETE FROM refused WHERE rowid = last_insert_rowid() - ?", (KEPT_REFUSALS,)),
            ]
        )
        self._refused[str(ticket)] = None
        if len(self._refused) > KEPT_REFUSALS:
            del self._refused[next(iter(self._refused))]

    async def _answer(self, grant: Grant, request: Launch) -> Launched:
        """If the job soon ends, this stands in for its report. The next regular one settles it."""
        assert grant.answer
        timer = asyncio.get_running_loop().call_later(launch.LAUNCH_ANSWER_S, wake, grant.answer)
        try:
            await grant.answer
        finally:
            timer.cancel()
            grant.answer = None
        if not grant.freed:
            return Launched(grant.record.amounts)
        output = _small_output(grant) if request.sends_output else None
        return Launched(grant.record.amounts, status=self._reports.status(grant), output=output)


def _small_output(grant: Grant) -> tuple[bytes, bytes] | None:
    if len(grant.processes) == 1:
        (process,) = grant.processes.values()
        stdout, stderr = process.spool("stdout"), process.spool("stderr")
        sizes = stdout.size, stderr.size
        with suppress(OSError):
            if max(sizes) <= SMALL_OUTPUT_BYTES:
                output = stdout.read(0, sizes[0]), stderr.read(0, sizes[1])
                return output if tuple(map(len, output)) == sizes else None
    return None

"""Deleting what nobody will ask for: output whose release this node missed, and orphans."""

import asyncio
import logging
import time

from uemfs.model.names import home_of
from uemfs.node.grants.grant import GrantRecord
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.grants.reports import send_report
from uemfs.node.running.runner import Runner
from uemfs.peer.concurrency import Changes
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.home import Report
from uemfs.peer.messages.recovery import ReportKept
from uemfs.peer.requests import Caller

PAUSE_S = (0.5, 3600.0)  # after a round in which a home was away, doubling; and after any other
BATCH = 500

log = logging.getLogger(__name__)


class Sweeper:
    def __init__(self, mesh: Mesh, grants: Grants, runner: Runner) -> None:
        self._mesh, self._grants, self._runner = mesh, grants, runner
        self._is_due = False
        self._changes = Changes()

    def hurry(self) -> None:
        self._is_due = True
        self._changes.notify()

    async def run(self) -> None:
        await self._end_orphans()
        pause_s = PAUSE_S[0]
        while True:
            self._is_due, began = False, time.monotonic()
            pause_s = PAUSE_S[1] if await self._sweep() else min(2 * pause_s, PAUSE_S[1])
            await asyncio.sleep(time.monotonic() - began)  # so it never takes over the daemon
            if await self._changes.until(lambda: self._is_due, pause_s) or pause_s == PAUSE_S[1]:
                pause_s = PAUSE_S[0]

    async def report_kept(self, request: ReportKept, origin: Origin) -> None:
        self._grants.report_all()
        self.hurry()

    async def _sweep(self) -> bool:
        """Returns whether every home answered."""
        after, away = "", set()
        while records := self._grants.records.settled_after(after, BATCH):
            after = str(records[-1].ticket)
            groups: dict[tuple[str, str], list[GrantRecord]] = {}
            for record in records:
                groups.setdefault((home_of(record.ticket.job), record.want.user), []).append(record)
            for (home, user), group in groups.items():
                try:
                    if home not in away:
                        await self._discard_unwanted(home, user, group)
                except OSError:
                    away.add(home)
            await asyncio.sleep(0)
        return not away

    async def _discard_unwanted(self, home: str, user: str, records: list[GrantRecord]) -> None:
        report = Report([], kept=[record.ticket for record in records])
        actions = await send_report(self._mesh, home, user, report)
        if jobs := sorted({ticket.job for ticket in actions.unknown}):
            log.warning("%s has no record of %s, whose output is kept", home, ", ".join(jobs))
        for ticket in actions.unwanted:
            if grant := await self._grants.find(ticket, Caller(user)):
                self._grants.discard(grant)

    async def _end_orphans(self) -> None:
        """Members whose grants are damaged or gone. They hold CPUs that are counted as free."""
        keys = await asyncio.to_thread(self._runner.keys)  # first: a grant is stored before these
        tickets = self._grants.records.tickets()
        for key in keys:
            if key.rpartition("-")[0] not in tickets:
                log.warning("%s belongs to no known job, and is ended and deleted", key)
                process = await self._runner.adopt(key, self._changes.notify)
                process.kill()
                await self._changes.until(lambda: process.outcome)  # noqa: B023
                await self._runner.discard(key)

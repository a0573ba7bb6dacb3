"""Attempts that nodes report in this home's name, of jobs that it has neither stored nor released.

Its state was lost, or is an older copy. They run on, and their nodes answer for them, until they
are released or `retention` has passed since their end.
"""

import errno
import logging
import time
from contextlib import suppress
from typing import NamedTuple

from uemfs.jobs.job import HomeContext
from uemfs.model import describe, events
from uemfs.model.job import JobState
from uemfs.model.names import home_of, is_job_id, number_of
from uemfs.model.outcome import LOST, Outcome
from uemfs.model.resources import Ticket
from uemfs.peer.concurrency import Changes
from uemfs.peer.messages.home import JobBrief, JobPart, Until
from uemfs.peer.messages.local_jobs import CommandLocalJob, DescribeLocalJob, GetLocalInfo
from uemfs.peer.messages.node import Discard, Member, ReadOutput
from uemfs.peer.messages.recovery import ListStarts
from uemfs.peer.requests import Caller

REASON = "its home has lost its record, so only its nodes know it"
EXPIRY_BATCH = 100

_TABLES = (
    "CREATE TABLE IF NOT EXISTS unknown_runs (number INTEGER, incarnation TEXT, serial INTEGER,"
    " node TEXT, user TEXT, ended REAL, released INTEGER,"
    " PRIMARY KEY (number, incarnation, serial, node)) WITHOUT ROWID",
    "CREATE INDEX IF NOT EXISTS unknown_runs_by_end ON unknown_runs (ended)",
)
_ONE = "number = ? AND incarnation = ? AND serial = ? AND node = ?"

log = logging.getLogger(__name__)


class _KeptGrant(NamedTuple):
    """One node's part of an attempt."""

    ticket: Ticket
    node: str
    user: str


class UnknownJobs:
    def __init__(self, context: HomeContext) -> None:
        self._context, self._mesh, self._database = context, context.mesh, context.store.database
        self._database.write_all([(sql, ()) for sql in _TABLES])
        self.changes = Changes()  # another has been reported

    def note(self, ticket: Ticket, node: str, user: str, has_ended: bool) -> bool:
        """Whether the node is to keep it."""
        key = number_of(ticket.job), ticket.incarnation, ticket.serial, node
        ended = time.time() if has_ended else None
        rows = self._database.read(f"SELECT ended, released FROM unknown_runs WHERE {_ONE}", *key)
        if not rows:
            sql = "INSERT INTO unknown_runs VALUES (?, ?, ?, ?, ?, ?, 0)"
            self._database.write(sql, *key, user, ended)
            self.changes.notify()
            log.warning(
                "%s has the job %s of %s, of which there is no record here; it %s until it is"
                " released or `retention` has passed",
                *(node, ticket.job, user, "is kept" if has_ended else "runs on, and is then kept"),
            )
        elif has_ended and rows[0][0] is None:
            self._database.write(f"UPDATE unknown_runs SET ended = ? WHERE {_ONE}", ended, *key)
        return not rows or not rows[0][1]

    def has(self, job: str) -> bool:
        return is_job_id(job) and home_of(job) == self._mesh.name and bool(self._grants(job))

    def running(self) -> list[dict[str, str]]:
        """The `info` of each, as far as it is known here."""
        rows = self._database.read(
            "SELECT number, user, group_concat(DISTINCT node) FROM unknown_runs"
            " WHERE ended IS NULL GROUP BY number, user"
        )
        return [
            _blank_info(f"{self._mesh.name}.{number}", user) | {"state": "running", "nodes": nodes}
            for number, user, nodes in rows
            if not self._context.store.has(number)
        ]

    async def describe(self, part: JobPart, until: Until) -> JobBrief:
        briefs = await self._briefs(part, until)
        first, user = briefs[0], self._grants(part.job)[0].user
        outcomes = [it.outcome for it in briefs if it.outcome]
        outcome = max(outcomes, key=lambda it: it.exit) if len(outcomes) == len(briefs) else None
        if outcome and outcome.state == "done" and (why := await self._why_not_done(part, first)):
            outcome = Outcome("lost", LOST, f"its home has lost its record, and {why}")
        ranks = 0, max(it.ranks[1] for it in briefs)
        return JobBrief(
            user, ranks, first.node, outcome, first.source if len(briefs) == 1 else None
        )

    async def info(self, part: JobPart) -> dict[str, str]:
        brief = await self.describe(part, "now")
        info = _blank_info(part.job, brief.user)
        info |= await self._mesh.call(brief.node, GetLocalInfo(part))
        if part.rank is None:
            info["nodes"] = ",".join(it.node for it in self._grants(part.job))
            del info["rank"]
        outcome = brief.outcome
        info["state"] = outcome.state if outcome else "running"
        info["reason"] = (outcome and outcome.reason) or REASON
        return info | describe.outcome_info(outcome) | {"user": brief.user}

    def owner(self, job: str) -> str:
        return self._grants(job)[0].user

    async def pass_to_nodes(self, request: CommandLocalJob, caller: Caller) -> None:
        nodes = [it.node for it in self._grants(request.part.job)]
        answers = await self._mesh.scatter(nodes, request, caller)
        for answer in answers.values():
            if isinstance(answer, OSError) and answer.errno != errno.ENOENT:
                raise answer

    async def expire(self, before: float) -> None:
        """A row outlasts its release, for a node that was out of reach then."""
        self._database.write(
            "DELETE FROM unknown_runs WHERE ended < ? AND released", before - 86400
        )
        sql = (
            "SELECT DISTINCT number FROM unknown_runs AS run WHERE ended < ?1 AND NOT released"
            " AND NOT EXISTS (SELECT 1 FROM unknown_runs WHERE number = run.number"
            " AND (ended IS NULL OR ended >= ?1)) LIMIT ?2"
        )
        while rows := self._database.read(sql, before, EXPIRY_BATCH):
            for (number,) in rows:
                await self.release(number)

    def lose_node(self, node: str) -> None:
        with suppress(OSError):
            self._database.write("DELETE FROM unknown_runs WHERE node = ?", node)

    async def release(self, number: int) -> None:
        grants = self._grants(f"{self._mesh.name}.{number}", only_latest=False)
        sql = "UPDATE unknown_runs SET released = 1, ended = ? WHERE number = ?"
        self._database.write(sql, time.time(), number)
        for ticket, node, user in grants:
            await self._mesh.scatter([node], Discard(ticket), Caller(user))

    async def _briefs(self, part: JobPart, until: Until) -> list[JobBrief]:
        nodes = [it.node for it in self._grants(part.job)]
        answers = await self._mesh.scatter(nodes, DescribeLocalJob(part, until))
        briefs = [it for it in map(answers.get, nodes) if isinstance(it, JobBrief)]
        errors = [it for it in answers.values() if isinstance(it, OSError)]
        if errors and not (briefs and part.rank is not None):
            raise errors[0]
        if not briefs:
            raise OSError(errno.ENOENT, f"{part.job} has been released")
        return briefs

    async def _why_not_done(self, part: JobPart, first: JobBrief) -> str:
        """Why members that have succeeded do not show that the job has; empty if they do."""
        grants, number = self._grants(part.job), number_of(part.job)
        if part.rank is not None or not grants:
            return ""
        ticket, node, user = grants[0]
        reports = ReadOutput(Member(node, ticket, first.ranks[0]), "reports", 0, 0)
        if (await self._mesh.call(node, reports, Caller(user))).size:  # it is a task worker
            return "with it the results of its tasks"
        answer = (await self._mesh.scatter([node], ListStarts([(number, number + 1)])))[node]
        for status in () if isinstance(answer, OSError) else answer.starts:
            others = set(status.start.nodes) - {it.node for it in grants}
            if status.start.ticket == ticket and others:
                return f"{min(others)} has yet to say how its members ended"
        return ""

    def _grants(self, job: str, only_latest: bool = True) -> list[_KeptGrant]:
        rows = self._database.read(
            "SELECT incarnation, serial, node, user FROM unknown_runs"
            " WHERE number = ? AND NOT released ORDER BY serial DESC, node",
            number_of(job),
        )
        grants = [_KeptGrant(Ticket(job, *row[:2]), *row[2:]) for row in rows]
        return [it for it in grants if it.ticket == grants[0].ticket or not only_latest]


def _blank_info(job: str, user: str) -> dict[str, str]:
    keys = describe.job_info(JobState(job, events.Submitted(user, (), "cloud"), 0))
    known = {"kind": "job", "id": job, "name": "unknown", "user": user, "reason": REASON}
    return dict.fromkeys(keys, "") | known

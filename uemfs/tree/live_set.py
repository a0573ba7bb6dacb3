"""Following all the jobs that satisfy some terms, for a query directory's `wait` and `events`.

The cluster's events say only which jobs to ask about. What counts is what their homes answer, so
an event that is lost can delay the end, but never bring it forward.
"""

import asyncio
import errno
import time
from contextlib import suppress
from typing import Any

import msgspec

from uemfs.jobs.service import EVENTS_BYTES
from uemfs.model.describe import Info, json_line
from uemfs.model.names import home_of
from uemfs.model.outcome import LOST
from uemfs.model.query import Terms
from uemfs.peer.concurrency import Changes
from uemfs.peer.messages.home import Describe, GetEvents, HadSucceeded, JobPart
from uemfs.peer.messages.registry import Cursor, GetClusterEvents, WasForgotten
from uemfs.peer.messages.search import FindJobs
from uemfs.peer.pacing import in_slices
from uemfs.tree.elements import PlaceInArray, matching_waiters, place_of, replaced
from uemfs.tree.gathering import Gaps
from uemfs.tree.search import for_each, search
from uemfs.tree.user_session import UserSession

RETRY_S = (0.25, 10.0)  # while a home is away: the first pause, and the longest
# After looking jobs up it pauses so many times as long, so that a busy home is hardly slowed.
PAUSE_FACTOR = 10
PAUSE_S = (0.02, 0.5)  # the least and the most
ARRAY_CHECK_S = 1.0  # while only elements that have no jobs yet are awaited
JOBS_AT_ONCE = 32
IDS_IN_A_TERM = 48  # the longest ids still fit
UNREAD_BYTES = 1 << 20  # with more, it waits for its reader


class LiveSet:
    """A job joins when it is seen to match, and stays even if it ceases to."""

    def __init__(self, session: UserSession, terms: Terms, keeps_events: bool) -> None:
        self.unread = bytearray()  # its jobs' events
        self.changes = Changes()  # of that
        self._session, self._terms, self._keeps_events = session, terms, keeps_events
        self._unended: dict[str, None] = {}
        self._statuses: dict[str, int] = {}  # of the others
        self._places: dict[str, PlaceInArray] = {}  # of those that are elements
        self._counts: dict[str, int] = {}  # how many of each job's events have been taken
        self._ends_taken: set[str] = set()  # the jobs whose end was among those

    async def follow(self) -> int:
        """The highest exit status, once all have ended. ENOENT if no job ever matched."""
        pause_s = RETRY_S[0]
        while True:
            gaps = Gaps(is_strict=True)
            try:
                cursor = (await self._session.ask_top(GetClusterEvents())).cursor
                # A job may submit another, at a home that has already answered, and then end.
                # So it is over only after a search in which nothing was new.
                has_news = await self._search_all(gaps)
                if (error := gaps.error()) and error.errno != errno.EHOSTDOWN:
                    raise error
                if error or self._unended:
                    await self._await_changes(cursor, pause_s if error else None)
                elif await self._expects_elements():
                    await self._await_changes(cursor, ARRAY_CHECK_S)
                elif not has_news and not await self._finds_late_elements(gaps):
                    return await self._highest_status()
            except OSError as failure:
                if failure.errno != errno.EHOSTDOWN:
                    raise
                error = failure
                await asyncio.sleep(RETRY_S[0])
            pause_s = min(2 * pause_s, RETRY_S[1]) if error else RETRY_S[0]

    async def _expects_elements(self) -> bool:
        arrays = {it.array for it in self._places.values()} - self._statuses.keys()
        return bool(await matching_waiters(self._session, arrays, self._terms))

    async def _finds_late_elements(self, gaps: Gaps) -> bool:
        """An array's last elements may have started since the search."""
        return bool(self._places and (await self._search_all(gaps) or gaps.error()))

    async def _highest_status(self) -> int:
        if not self._statuses:
            terms = "/".join(it for it in self._terms if it != "kind=job") or "the search"
            raise OSError(errno.ENOENT, f"no job satisfies {terms}, so there is none to wait for")
        earlier = await replaced(self._places)
        return max(status for job, status in self._statuses.items() if job not in earlier)

    async def _search_all(self, gaps: Gaps) -> bool:
        """Whether any job has joined or ended."""
        had_unended, found = bool(self._unended), await self._search((), gaps)
        has_news = await self._admit(found)
        left = [it for it in self._unended if it not in found and home_of(it) not in gaps.homes]
        await for_each(self._ask_about, left, JOBS_AT_ONCE)
        return had_unended or has_news

    async def _search(self, more: Terms, gaps: Gaps) -> dict[str, int | None]:
        def status(info: Info) -> tuple[str, int | None]:
            if place := place_of(info):
                self._places[info["id"]] = place
            return info["id"], int(info["exit"]) if info.get("exit") else None

        request = FindJobs((*self._terms, *more), ("exit", "array", "index"))
        return dict(await search(self._session, request, status, gaps))

    async def _admit(self, found: dict[str, int | None]) -> bool:
        async def admit(job: str) -> None:
            await self._take_events(job)
            self._note(job, found[job])

        news = [
            job
            async for job, status in in_slices(found.items())
            if status is None or status != self._statuses.get(job)
        ]
        await for_each(admit, news, JOBS_AT_ONCE)
        return bool(news)

    async def _await_changes(self, cursor: Cursor, timeout_s: float | None) -> None:
        """Return when it is time to search again."""
        tasks = [asyncio.create_task(self._listen(cursor))]
        if self._unended:
            tasks.append(asyncio.create_task(self._await_each()))
        try:
            await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
        for end in ends:
            if isinstance(end, Exception):
                raise end

    async def _await_each(self) -> None:
        """One at a time is enough for the end to be noticed, whatever becomes of the events."""
        while self._unended:
            await self._ask_about(next(reversed(self._unended)), wait=True)

    async def _listen(self, cursor: Cursor) -> None:
        while True:
            cursor, lines = await self._session.ask_top(GetClusterEvents(cursor))
            events = [msgspec.json.decode(line) async for line in in_slices(lines)]
            had_unended, began = bool(self._unended), time.monotonic()
            await self._hear([it for it in events if isinstance(it.get("job"), str)])
            if had_unended and not self._unended:
                return
            pause_s = PAUSE_FACTOR * (time.monotonic() - began)
            await asyncio.sleep(min(max(pause_s, PAUSE_S[0]), PAUSE_S[1]))
            if any(it["event"] in ("missed", "up") for it in events):
                return

    async def _hear(self, events: list[dict[str, Any]]) -> None:
        ends = {it["job"]: it for it in events if it["event"] == "ended"}
        changed = dict.fromkeys(it["job"] for it in events)

        async def update(job: str) -> None:
            await self._take_events(job)
            if job in self._unended and (end := ends.get(job)):
                self._note(job, end["exit"], end)

        others = [job for job in changed if job not in self._unended]
        await for_each(update, (job for job in changed if job in self._unended), JOBS_AT_ONCE)
        for first in range(0, len(others), IDS_IN_A_TERM):
            term = "id=" + ",".join(others[first : first + IDS_IN_A_TERM])
            await self._admit(await self._search((term,), gaps := Gaps()))
            if gaps.homes:
                gaps.check()

    async def _ask_about(self, job: str, wait: bool = False) -> None:
        request = Describe(JobPart(job), "ended" if wait else "now")
        try:
            outcome = (await self._session.ask(home_of(job), request)).outcome
        except FileNotFoundError:
            status = await self._status_of_released(job)
            if job in self._unended:
                self._note(job, status)
            return
        await self._take_events(job)
        if outcome:
            self._note(job, outcome.exit)

    async def _status_of_released(self, job: str) -> int:
        home = home_of(job)
        try:
            return 0 if await self._session.ask(home, HadSucceeded(job)) else LOST
        except FileNotFoundError:  # a registry that has lost its state knows no server at first
            if not await self._session.ask_top(WasForgotten(home)):
                raise OSError(errno.EHOSTDOWN, f"{home} has yet to come back") from None
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
        return LOST

    def _note(self, job: str, status: int | None, end: dict[str, Any] | None = None) -> None:
        if status is None:
            self._unended[job] = None
            if self._statuses.pop(job, None) is not None:  # it has been requeued
                self._ends_taken.discard(job)
            return
        self._unended.pop(job, None)
        self._statuses[job] = status
        if self._keeps_events and job not in self._ends_taken:  # its home no longer has it
            line = {"time": round(time.time(), 3), "event": "released", "job": job, "exit": status}
            self._add_lines(job, [json_line(end or line)])
            self._ends_taken.add(job)

    async def _take_events(self, job: str) -> None:
        """The last one that was taken is asked for again, so that the home answers at once."""
        if not self._keeps_events:
            return
        await self.changes.until(lambda: len(self.unread) < UNREAD_BYTES)
        with suppress(FileNotFoundError):
            while True:
                first = max(self._counts.get(job, 0) - 1, 0)
                lines = await self._session.ask(home_of(job), GetEvents(job, first))
                known = self._counts.get(job, 0)  # another call may have overtaken
                self._add_lines(job, lines[known - first :])
                self._counts[job] = max(known, first + len(lines))
                if len(lines) < 2 or sum(map(len, lines)) < EVENTS_BYTES:
                    return

    def _add_lines(self, job: str, lines: list[bytes]) -> None:
        if any(b'"event":"ended","job"' in line for line in lines):
            self._ends_taken.add(job)
        self.unread += b"".join(lines)
        self.changes.notify()

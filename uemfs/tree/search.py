"""Asking every home for the jobs that satisfy some terms."""

import asyncio
import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from uemfs.jobs.search import admitted_states, ended_since
from uemfs.model.describe import Info
from uemfs.model.names import home_of, number_of
from uemfs.model.query import parse
from uemfs.model.terms import OneOf
from uemfs.peer.messages.registry import CutOff, Homes
from uemfs.peer.messages.search import FindJobs, Page, Position
from uemfs.peer.pacing import Pacer, in_slices
from uemfs.tree.gathering import Gaps
from uemfs.tree.user_session import UserSession

HOMES_AT_ONCE = 16

T = TypeVar("T")


async def search(
    session: UserSession, request: FindJobs, convert: Callable[[Info], T], gaps: Gaps
) -> list[T]:
    """What `convert` makes of each, by home and then by age. The `limit` is for each home."""
    found: dict[str, dict[int, T]] = {home: {} for home in await _homes(session, request, gaps)}

    async def ask(home: str) -> None:
        try:
            async for infos in _pages(session, home, request):
                async for info in in_slices(infos):
                    found[home][number_of(info["id"])] = convert(info)
        except OSError as error:
            gaps.homes[home] = error

    await for_each(ask, found, HOMES_AT_ONCE)
    results: list[T] = []
    async for jobs in in_slices(found.values()):
        results += map(jobs.__getitem__, sorted(jobs))
    return results


async def note_if_cut_off(session: UserSession, gaps: Gaps) -> None:
    try:
        gaps.lost_parent = await session.ask_top(CutOff())
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # release 0.1.0
            raise


async def for_each(work: Callable[[T], Awaitable[None]], items: Iterable[T], at_once: int) -> None:
    """Start the work on the items in order, a few in each turn of the event loop."""
    waiting, pacer = list(items)[::-1], Pacer()

    async def worker() -> None:
        while waiting:
            await work(waiting.pop())
            await pacer.turn()

    workers = [asyncio.create_task(worker()) for _ in range(min(len(waiting), at_once))]
    try:
        await asyncio.gather(*workers)
    finally:  # after one's error, the others must not go on unseen
        for task in workers:
            task.cancel()


async def _homes(session: UserSession, request: FindJobs, gaps: Gaps) -> list[str]:
    """The homes that could have a match, so that the search survives the loss of any other."""
    terms = parse(request.terms).searches
    if not admitted_states(terms):
        return []
    on_user = tuple(term.text for term in terms if term.key == "user")
    homes = await session.ask_top(Homes(True, ended_since(terms), on_user, gaps.is_strict))
    for term in terms:
        if isinstance(term, OneOf) and term.key == "id":
            named = {home_of(it) for it in term.values if isinstance(it, str)}
            homes = [home for home in homes if home in named]
            if len(homes) == len(named):
                return homes
    await note_if_cut_off(session, gaps)
    return homes


async def _pages(session: UserSession, home: str, request: FindJobs) -> AsyncIterator[list[Info]]:
    keys = request.keys and ("id", *request.keys)
    after: Position | None = Position()
    while after:
        answer = await session.tell(home, FindJobs(request.terms, keys, request.limit, after))
        page = answer if isinstance(answer, Page) else Page(answer)
        yield page.infos
        after = page.following

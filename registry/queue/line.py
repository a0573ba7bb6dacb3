"""Requests that wait for room. In a plain line, the oldest that fits goes first."""

import asyncio
import errno
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import islice

from uemfs.registry.explain import never, not_now
from uemfs.registry.index import Index
from uemfs.registry.placing.placer import Order, Placer, Plan

MAX_EXPLAINED = 200
MAX_LOOKS = 10_000

Info = dict[str, str]


@dataclass(eq=False)
class Waiter:
    order: Order
    kind: str  # requests of one kind fit alike
    turn: asyncio.Future[Plan | None]

    def __lt__(self, other: "Waiter") -> bool:
        return self.order.submitted < other.order.submitted

    @property
    def id(self) -> str:
        return self.order.want.job


class Line:
    def __init__(self, index: Index, placer: Placer) -> None:
        self._index, self._placer = index, placer
        self._kinds: dict[str, list[Waiter]] = {}
        self._by_job: dict[str, Waiter] = {}

    def __len__(self) -> int:
        return len(self._by_job)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(list(self._by_job.values()))

    def join(self, order: Order) -> Waiter:
        if earlier := self._by_job.get(order.want.job):  # its home has given that request up
            self.leave(earlier)
            if not earlier.turn.done():
                earlier.turn.set_exception(OSError(errno.ECANCELED, "it was asked for again"))
        waiter = Waiter(order, self._kind(order), asyncio.get_running_loop().create_future())
        insort(self._kinds.setdefault(waiter.kind, []), waiter)
        self._by_job[waiter.id] = waiter
        return waiter

    def leave(self, waiter: Waiter) -> None:
        if self._by_job.get(waiter.id) is waiter:
            del self._by_job[waiter.id]
            alike = self._kinds[waiter.kind]
            alike.remove(waiter)
            if not alike:
                del self._kinds[waiter.kind]

    async def deal(self) -> bool:
        """Give their turns to all that can start, and say whether any could."""
        leaders, dealt = [alike[0] for alike in self._kinds.values()], False
        heapify(leaders)
        while leaders:
            waiter = heappop(leaders)
            if plan := await self._placer.plan(waiter.order):
                self._give(waiter, plan)
                dealt = True
                if alike := self._kinds.get(waiter.kind):
                    heappush(leaders, alike[0])
        return dealt

    def standing(self, jobs: list[str]) -> dict[str, Info]:
        """What `info` should say of those of the jobs that wait here."""
        waiters = [self._by_job[job] for job in jobs if job in self._by_job]
        examples = {waiter.kind: waiter for waiter in waiters}
        explained = islice(examples.items(), self._affordable())
        reasons = {kind: self._reason(waiter) for kind, waiter in explained}
        return {
            it.id: {"reason": reasons.get(it.kind, "waiting for resources"), "estimated_start": ""}
            for it in waiters
        }

    def _affordable(self) -> int:
        """For how many jobs one answer may look at every node."""
        return min(MAX_EXPLAINED, 1 + MAX_LOOKS // (1 + len(self._index.records)))

    def _kind(self, order: Order) -> str:
        return repr((order.want.user, order.query.terms))

    def _give(self, waiter: Waiter, plan: Plan) -> None:
        self.leave(waiter)
        if waiter.turn.done():
            self._placer.drop(plan)
        else:
            waiter.turn.set_result(plan)

    def _reason(self, waiter: Waiter) -> str:
        order = waiter.order
        if short := never(self._index, order.query, order.want.user):
            return f"waiting for a node to join, since {short}"
        return f"waiting for resources ({not_now(self._index, order.query, order.want)})"

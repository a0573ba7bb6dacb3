"""Requests that wait at the top for room: the oldest that fits goes first.

Nothing here is stored. Each job's home keeps the job, and asks again if this server goes.
"""

import asyncio
import time
from bisect import insort
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from uemfs.model.query import Terms
from uemfs.model.record import Patch, Record
from uemfs.peer.concurrency import Changes, Tasks
from uemfs.registry.explain import never, not_now
from uemfs.registry.index import Index
from uemfs.registry.placer import Order, Placer, Plan

REST_SHARE = 3  # after a fruitless round, rest this many times as long as it took

Kind = tuple[str, Terms]  # requests of one kind fit alike


@dataclass(eq=False)
class Waiter:
    order: Order
    turn: asyncio.Future[Plan | None]

    def __lt__(self, other: "Waiter") -> bool:
        return self.order.submitted < other.order.submitted

    @property
    def kind(self) -> Kind:
        return self.order.want.user, self.order.query.terms


class Queue:
    def __init__(self, index: Index, placer: Placer) -> None:
        self._index, self._placer = index, placer
        self._lines: dict[Kind, list[Waiter]] = {}
        self._by_job: dict[str, Waiter] = {}
        self._stale = False
        self._changes = Changes()
        self._tasks = Tasks()
        self._tasks.start(self._deal_forever())
        index.listeners.append(self._node_changed)

    def __len__(self) -> int:
        return len(self._by_job)

    async def await_turn(self, order: Order) -> Plan | None:
        """A plan for it, or None if this server is no longer the top."""
        waiter = Waiter(order, asyncio.get_running_loop().create_future())
        insort(self._lines.setdefault(waiter.kind, []), waiter)
        self._by_job[order.want.job] = waiter
        self.reconsider()
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if waiter.turn.cancelled():
                self._remove(waiter)
            elif plan := waiter.turn.result():
                self._placer.drop(plan)
                self.reconsider()
            raise

    def standing(self, jobs: list[str]) -> dict[str, dict[str, str]]:
        waiters = {job: self._by_job[job] for job in jobs if job in self._by_job}
        examples = {waiter.kind: waiter.order for waiter in waiters.values()}
        reasons = {kind: self._reason(order) for kind, order in examples.items()}
        return {job: {"reason": reasons[waiter.kind]} for job, waiter in waiters.items()}

    def reconsider(self) -> None:
        if self._lines:
            self._stale = True
            self._changes.notify()

    def dismiss_all(self) -> None:
        lines, self._lines, self._by_job = self._lines, {}, {}
        for waiter in (waiter for line in lines.values() for waiter in line):
            if not waiter.turn.done():
                waiter.turn.set_result(None)

    async def close(self) -> None:
        await self._tasks.close()

    def _node_changed(self, record: Record, patch: Patch) -> None:
        self.reconsider()

    def _reason(self, order: Order) -> str:
        asked = self._index, order.query, order.want.user
        if short := never(*asked):
            return f"waiting for a node to join, since {short}"
        return f"waiting for resources ({not_now(*asked)})"

    def _remove(self, waiter: Waiter) -> None:
        line = self._lines.get(waiter.kind, [])
        if waiter in line:
            line.remove(waiter)
            if not line:
                del self._lines[waiter.kind]
        if self._by_job.get(waiter.order.want.job) is waiter:
            del self._by_job[waiter.order.want.job]

    async def _deal_forever(self) -> None:
        while True:
            await self._changes.until(lambda: self._stale)
            self._stale, began = False, time.thread_time()
            if not await self._deal():
                await asyncio.sleep(min(REST_SHARE * (time.thread_time() - began), 0.5))

    async def _deal(self) -> bool:
        """Give turns in order of age, and say whether any was given."""
        leaders, dealt = [line[0] for line in self._lines.values()], False
        heapify(leaders)
        while leaders:
            waiter = heappop(leaders)
            plan = await self._placer.plan(waiter.order)
            if plan is None:
                continue
            self._remove(waiter)
            if waiter.turn.done():
                self._placer.drop(plan)
            else:
                waiter.turn.set_result(plan)
                dealt = True
            if line := self._lines.get(waiter.kind):
                heappush(leaders, line[0])
        return dealt

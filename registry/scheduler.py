"""Placing a job at the lowest registry that can serve it, and the `policy/` files."""

import asyncio
import errno
import time

import msgspec

from uemfs.model.events import Placed
from uemfs.model.query import Query, Terms, parse
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.registry import CheckTerms, Place, Standing
from uemfs.peer.messages.server import CommandPolicy, PolicyInfo
from uemfs.policies.settings import Settings
from uemfs.registry.explain import never, not_now
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.index import Index
from uemfs.registry.matching import want_of
from uemfs.registry.placement import Placement
from uemfs.registry.placer import Order, Placer
from uemfs.registry.queue import Queue
from uemfs.registry.worker import Worker
from uemfs.store.database import Database

REFUSED_PAUSE_S = 0.05  # the index was out of date; give it time to hear


class Scheduler:
    def __init__(
        self, mesh: Mesh, index: Index, hierarchy: Hierarchy, database: Database, settings: Settings
    ) -> None:
        self._mesh, self._index, self._hierarchy = mesh, index, hierarchy
        self._worker = Worker()
        self._placement = Placement(database, self._worker, settings.place, settings.modules)
        self._placer = Placer(mesh, index, self._placement)
        self._queue = Queue(index, self._placer)
        hierarchy.on_lineage.append(self._lineage_changed)
        mesh.serve(Place, self._place)
        mesh.serve(CheckTerms, self._check_terms)
        mesh.serve(Standing, self._standing)
        mesh.serve(CommandPolicy, self._command)
        mesh.serve(PolicyInfo, self._info)

    async def close(self) -> None:
        await self._queue.close()
        await self._placer.close()
        await self._worker.close()

    async def _place(self, request: Place, origin: Origin) -> Placed:
        user, job = origin.caller.require_user(), request.ticket.job
        submitted = time.monotonic() - request.age_s
        while True:
            query = parse(request.terms, self._index.counters)
            order = Order(
                request.ticket, query, want_of(query, user, job), submitted, request.alone
            )
            parent = None if request.alone else self._hierarchy.parent
            if parent is None:
                if placed := await self._place_at_top(order, request.wait):
                    return placed
                continue
            if self._may_place_beneath(query) and (placed := await self._try(order)):
                return placed
            request = msgspec.structs.replace(request, age_s=time.monotonic() - submitted)
            return await self._mesh.call_over(parent, request, origin.caller)

    def _may_place_beneath(self, query: Query) -> bool:
        """A node leaves its parent to choose, and a preference is best met where all is known."""
        return not self._hierarchy.is_node and not query.preferred and self._knows(query)

    def _knows(self, query: Query) -> bool:
        try:
            self._check(query)
        except OSError:
            return False  # a higher registry may have that policy
        return True

    async def _place_at_top(self, order: Order, may_wait: bool) -> Placed | None:
        """None if it should be asked for again."""
        if may_wait and self._hierarchy.is_cut_off and not self._knows(order.query):
            await self._hierarchy.changes.next()
            return None
        self._check(order.query)
        if (not may_wait or not self._queue) and (placed := await self._try(order)):
            return placed
        if not may_wait:
            raise self._too_few(order)
        if self._hierarchy.parent and not order.alone:
            return None
        plan = await self._queue.await_turn(order)
        placed = await self._placer.secure(plan) if plan else None
        if plan and not placed:
            await asyncio.sleep(REFUSED_PAUSE_S)
        return placed

    async def _try(self, order: Order) -> Placed | None:
        plan = await self._placer.plan(order)
        return await self._placer.secure(plan) if plan else None

    def _too_few(self, order: Order) -> OSError:
        asked = self._index, order.query, order.want.user
        why = never(*asked) or f"too few nodes are free ({not_now(*asked)})"
        return OSError(errno.ENOENT, f"{why}; to wait for them, open a clone in wait/ or queue/")

    def _check(self, query: Query) -> None:
        unserved = {"spot": query.spot, "after=": query.after}
        unserved |= {f"{key}=": query.choices.get(key) for key in ("queue", "app")}
        for term, given in unserved.items():
            if given:
                raise OSError(errno.EINVAL, f"this release does not know {term}; leave it out")
        if policy := query.choices.get("policy"):
            self._placement.check(policy)

    async def _check_terms(self, request: CheckTerms, origin: Origin) -> None:
        self._check(self._parse(request.terms))

    def _parse(self, terms: Terms) -> Query:
        return parse(terms, self._index.counters)

    async def _standing(self, request: Standing, origin: Origin) -> dict[str, dict[str, str]]:
        return self._queue.standing(request.jobs)

    def _lineage_changed(self) -> None:
        if self._hierarchy.parent:
            self._queue.dismiss_all()

    async def _command(self, request: CommandPolicy, origin: Origin) -> None:
        command = request.command
        command.check("policy")
        if self._hierarchy.is_node and self._hierarchy.parent:  # a node's policy is its parent's
            return await self._mesh.call_over(self._hierarchy.parent, request, origin.caller)
        origin.caller.require_admin("change the policy")
        await self._placement.choose(command.words[0].lower())
        return self._queue.reconsider()

    async def _info(self, request: PolicyInfo, origin: Origin) -> dict[str, str]:
        if self._hierarchy.is_node and self._hierarchy.parent:
            return await self._mesh.call_over(self._hierarchy.parent, request, origin.caller)
        return {
            "server": self._mesh.name,
            **self._placement.info(),
            "waiting": str(len(self._queue)),
        }

"""Placing a job at the lowest registry that can serve it."""

import asyncio
import errno
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from uemfs.model.events import Placed
from uemfs.model.query import Query, Terms, parse
from uemfs.model.record import ServerRecord
from uemfs.model.resources import want_of
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.registry import CheckTerms, GetQueueInfo, Place
from uemfs.registry.explain import never, not_now
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.index import Index
from uemfs.registry.placing.active_policy import ActivePolicy
from uemfs.registry.placing.reserver import PendingJob, Reserver
from uemfs.registry.queue.service import JobQueue

if TYPE_CHECKING:
    from uemfs.registry.providers.service import Providers

REFUSED_PAUSE_S = 0.05  # the index was out of date; give it time to hear


class Placer:
    def __init__(
        self,
        mesh: Mesh,
        index: Index,
        hierarchy: Hierarchy,
        placement: ActivePolicy,
        placer: Reserver,
        queue: JobQueue,
        providers: Callable[[], "Providers | None"],
    ) -> None:
        self._providers = providers
        self._mesh, self._index, self._hierarchy = mesh, index, hierarchy
        self._placement, self._placer, self._queue = placement, placer, queue
        hierarchy.on_lineage.append(self._lineage_changed)
        mesh.serve(Place, self._place)
        mesh.serve(CheckTerms, self._check_terms)
        mesh.serve(GetQueueInfo, self._standing)

    async def _place(self, request: Place, origin: Origin) -> Placed:
        user, job = origin.caller.require_user(), request.ticket.job
        submitted = time.monotonic() - request.age_s
        while True:
            query = parse(request.terms, self._index.counters)
            order = PendingJob(
                request.ticket, query, want_of(query, user, job), submitted, request.alone
            )
            parent = None if request.alone else self._hierarchy.parent
            if parent is None:
                if placed := await self._place_at_top(order, request.wait):
                    return placed
                continue
            if self._may_place_beneath(query, request.wait) and (
                placed := await self._try(order, self._idle_candidates(order))
            ):
                return placed
            request = msgspec.structs.replace(request, age_s=time.monotonic() - submitted)
            return await self._mesh.call_over(parent, request, origin.caller)

    def _may_place_beneath(self, query: Query, may_wait: bool) -> bool:
        """A node leaves its parent to choose, and a preference is best met where all is known."""
        if self._hierarchy.is_node or query.preferred or self._needs_the_top(query, may_wait):
            return False
        return not query.app and self._knows(query)  # only the top has all of its history

    def _needs_the_top(self, query: Query, may_wait: bool) -> bool:
        is_batch = may_wait and not query.spot and not query.inside
        return "queue" in query.choices or (is_batch and self._hierarchy.top_has_queues)

    def _idle_candidates(self, order: PendingJob) -> list[ServerRecord]:
        """Only the top knows that there is no room without preempting."""
        return [it for it in self._placer.candidates(order) if not it.must_preempt(order.want)]

    def _knows(self, query: Query) -> bool:
        try:
            self._check(query)
        except OSError:
            return False  # a higher registry may have that policy
        return True

    async def _place_at_top(self, order: PendingJob, may_wait: bool) -> Placed | None:
        """None if it should be asked for again."""
        hierarchy, query = self._hierarchy, order.query
        if may_wait and hierarchy.is_cut_off and not order.alone:
            lacks_rules = self._needs_the_top(query, may_wait) and not hierarchy.has_queues
            if lacks_rules or not self._knows(query):
                await hierarchy.changes.next()
                return None
        self._check(query)
        if not may_wait:
            return await self._place_now(order)
        order = self._queue.admit(order)
        if self._queue.lets_pass(order) and (placed := await self._try(order)):
            return placed
        if hierarchy.parent and not order.alone:
            return None
        plan = await self._queue.await_turn(order)
        placed = await self._placer.secure(plan) if plan else None
        if plan and not placed:
            await asyncio.sleep(REFUSED_PAUSE_S)
        return placed

    async def _place_now(self, order: PendingJob) -> Placed:
        if "queue" in order.query.choices:
            raise OSError(errno.EINVAL, "queue= is for jobs that wait; use wait/ or queue/")
        await self._queue.settle()
        if placed := await self._try(order):
            return placed
        index, query = self._index, order.query
        why = order.declined and f"the policy finds too few nodes ({order.declined})"
        why = why or never(index, query, order.want.user)
        why = why or f"too few nodes are free ({not_now(index, query, order.want)})"
        raise OSError(errno.ENOENT, f"{why}; to wait for them, open a clone in wait/ or queue/")

    async def _try(
        self, order: PendingJob, nodes: list[ServerRecord] | None = None
    ) -> Placed | None:
        plan = await self._placer.plan(order, nodes)
        return await self._placer.secure(plan) if plan else None

    def _check(self, query: Query) -> None:
        if policy := query.choices.get("policy"):
            self._placement.check(policy)

    async def _check_terms(self, request: CheckTerms, origin: Origin) -> None:
        query = self._parse(request.terms)
        self._check(query)
        if self._hierarchy.has_queues or not self._hierarchy.is_cut_off:
            self._queue.route(query)

    def _parse(self, terms: Terms) -> Query:
        return parse(terms, self._index.counters)

    async def _standing(self, request: GetQueueInfo, origin: Origin) -> dict[str, dict[str, str]]:
        if not request.is_sequel:
            await self._queue.settle()
        infos, providers = await self._queue.standing(request.jobs), self._providers()
        remarks = await providers.remarks() if providers else {}
        for job, info in infos.items():
            if remark := remarks.get(job):
                info["reason"] += f"; {remark}"
        return infos

    def _lineage_changed(self) -> None:
        if self._hierarchy.parent:
            self._queue.dismiss_all()

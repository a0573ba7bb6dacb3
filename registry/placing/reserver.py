"""Reserving nodes for one job, all or none. A policy proposes, and the nodes decide."""

import asyncio
import errno
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from uemfs.model.events import Placed
from uemfs.model.query import Query
from uemfs.model.record import ServerRecord
from uemfs.model.resources import NEVER, Amounts, GrantSummary, Ticket, Want
from uemfs.model.systems import joint_configuration
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.node import Kill, Reserve, Reserved
from uemfs.peer.requests import Caller
from uemfs.registry.index import Index
from uemfs.registry.placing.active_policy import ActivePolicy

CONTENTION_PAUSE_S = 0.02
CONTENTION_ROUNDS = 25  # a younger group lets go within one round trip, or has all that it needs
MANY_SERVERS = 500  # a look at so many takes milliseconds


@dataclass(eq=False)
class PendingJob:
    """A job that wants placing."""

    ticket: Ticket
    query: Query
    want: Want
    submitted: float  # on the monotonic clock
    alone: bool = False  # not on a peer's nodes
    queue: str = ""
    declined: str = ""  # the policy's reason, if it would not use enough of the nodes with room


@dataclass
class NodeChoice:
    """Nodes to ask, best first. Until it is secured or dropped, no other plan counts on them."""

    order: PendingJob
    nodes: list[str]
    reason: str


class Reserver:
    def __init__(self, mesh: Mesh, index: Index, placement: ActivePolicy) -> None:
        self._mesh, self._index, self._placement = mesh, index, placement
        self._asked: dict[
            str, dict[str, GrantSummary]
        ] = {}  # by node and job, and not yet answered
        self._turn = asyncio.Lock()
        self._tasks = TaskSet()

    def candidates(self, order: PendingJob) -> list[ServerRecord]:
        """The nodes with room for it now. A peer's come in only if ours are too few."""
        index, now = self._index, time.monotonic()
        found = index.select(order.query.filters, index.names_of("node"))
        want = order.want
        nodes = [it for it in found if not it.obstacle(want, now, self.taken(it, want.inside))]
        ours = [node for node in nodes if not index.sources[node.name].is_peer]
        return ours if order.alone or len(ours) >= order.query.num else nodes

    def taken(self, node: ServerRecord, inside: str = "") -> Amounts:
        """What has been asked of the node, and does not show in its record yet."""
        asked = self._asked.get(node.name)
        if not asked:
            return {}
        taken: Counter[str] = Counter()
        for job, claim in asked.items():
            if job not in node.claims and claim.inside == inside:
                taken.update(claim.amounts)
        return taken

    async def plan(
        self, order: PendingJob, nodes: Sequence[ServerRecord] | None = None
    ) -> NodeChoice | None:
        """Rank `nodes`, or else all with room. None if they, or the policy's, are too few."""
        if len(self._index.records) > MANY_SERVERS:
            async with self._turn:  # one a turn of the loop, or a burst would silence heartbeats
                await asyncio.sleep(0)
        query, nodes = order.query, self.candidates(order) if nodes is None else nodes
        if len(nodes) < query.num:
            return None
        seen = {it.name: self.as_promised(it) for it in sorted(nodes, key=attrgetter("name"))}
        offered = [it.part(query.inside) if query.inside else it for it in seen.values()]
        names, reason, _ = await self._placement.rank(query, order.want.user, offered)
        if len(names) < query.num:
            order.declined = reason
            return None
        names.sort(key=lambda it: seen[it].must_preempt(order.want))
        if query.preferred:
            names.sort(key=lambda it: -sum(term.holds(seen[it].info) for term in query.preferred))
        self._count_on(order, names[: query.num])
        return NodeChoice(order, names, reason)

    def drop(self, plan: NodeChoice) -> None:
        self._stop_counting_on(plan.order, plan.nodes[: plan.order.query.num])

    async def secure(self, plan: NodeChoice) -> Placed | None:
        """Ask the nodes, and replace each that refuses with the next.

        After None the ticket can be used again. After EHOSTDOWN the home must ask with another.
        """
        order, num = plan.order, plan.order.query.num
        granted: dict[str, Amounts] = {}
        asking, spare = plan.nodes[:num], plan.nodes[num:]
        unsure: set[str] = set()  # they may hold a reservation that will not be used
        try:
            for patience in range(CONTENTION_ROUNDS + len(spare), 0, -1):
                unsure.update(asking)
                offers = await self._ask(order, asking)
                granted |= {name: it.granted for name, it in offers.items() if it.granted}
                unsure -= offers.keys()
                if not (missing := num - len(granted)):
                    if unsure:
                        self._tasks.start(self._give_back(order, unsure))
                    return _placed(plan, granted, self._index)
                asking, spare = spare[:missing], spare[missing:]
                contended = [name for name, offer in offers.items() if offer.contended]
                if len(asking) + len(contended) < missing or patience == 1:
                    break
                if len(asking) < missing:
                    asking += contended[: missing - len(asking)]
                    await asyncio.sleep(CONTENTION_PAUSE_S)
                self._count_on(order, asking)
        except BaseException:
            self._tasks.start(self._give_back(order, {*granted, *unsure}))
            raise
        # A Kill that is still on its way could end a later reservation under the same ticket.
        if doubt := await self._give_back(order, {*granted, *unsure}):
            raise doubt
        return None

    async def close(self) -> None:
        await self._tasks.close()

    async def _ask(self, order: PendingJob, names: list[str]) -> dict[str, Reserved]:
        age_s = time.monotonic() - order.submitted
        request = Reserve(order.ticket, order.want, age_s, order.query.num > 1)
        try:
            answers = await self._mesh.scatter(names, request, Caller(order.want.user))
        finally:
            self._stop_counting_on(order, names)
        return {name: offer for name, offer in answers.items() if isinstance(offer, Reserved)}

    async def _give_back(self, order: PendingJob, names: set[str]) -> OSError | None:
        """The error of a node that may not have heard."""
        answers = await self._mesh.scatter(names, Kill(order.ticket), Caller(order.want.user))
        errors = (it for it in answers.values() if isinstance(it, OSError))
        return next((it for it in errors if it.errno == errno.EHOSTDOWN), None)

    def _count_on(self, order: PendingJob, names: Iterable[str]) -> None:
        for node in filter(None, map(self._index.records.get, names)):
            want = order.want
            ends = time.monotonic() + want.time_s
            claim = GrantSummary(
                want.user, node.share(want), ends, want.inside, want.spot, want.app
            )
            self._asked.setdefault(node.name, {})[want.job] = claim

    def _stop_counting_on(self, order: PendingJob, names: Iterable[str]) -> None:
        for name in names:
            if asked := self._asked.get(name):
                asked.pop(order.want.job, None)
                if not asked:
                    del self._asked[name]

    def as_promised(self, node: ServerRecord) -> ServerRecord:
        """The node as a policy should see it, so that a burst of jobs is placed like a series."""
        if node.name not in self._asked:
            return node
        taken = self.taken(node)
        free = {f"{counter}_free": str(node.free(counter) - it) for counter, it in taken.items()}
        claims = self._asked[node.name] | node.claims
        return ServerRecord(node.name, node.info | free, claims, node.holds, node.facts)


def _placed(plan: NodeChoice, granted: dict[str, Amounts], index: Index) -> Placed:
    order = plan.order
    least = {key: min(it[key] for it in granted.values()) for key in order.want.amounts}
    time_s = None if order.want.time_s == NEVER else order.want.time_s
    nodes = filter(None, map(index.records.get, granted))
    system = joint_configuration(node.info for node in nodes) if order.want.app else ""
    return Placed(order.ticket, tuple(granted), least, plan.reason, time_s, order.queue, system)

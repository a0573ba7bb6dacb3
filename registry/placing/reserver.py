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
MANY_SERVERS = 500  # searching so many takes milliseconds


@dataclass(eq=False)
class PendingJob:
    """A job that is to be placed."""

    ticket: Ticket
    query: Query
    want: Want
    submitted: float  # on the monotonic clock
    alone: bool = False  # not on a peer's nodes
    queue: str = ""
    declined: str = ""  # the policy's reason, if it would not use enough of the nodes with room


@dataclass
class NodeChoice:
    """Nodes to ask, best first. Until it is reserved or dropped, no other job counts on them."""

    pending: PendingJob
    nodes: list[str]
    reason: str


class Reserver:
    def __init__(self, mesh: Mesh, index: Index, placement: ActivePolicy) -> None:
        self._mesh, self._index, self._placement = mesh, index, placement
        self._asked: dict[str, dict[str, GrantSummary]] = {}  # not yet answered, by node and job
        self._turn = asyncio.Lock()
        self._tasks = TaskSet()

    def candidates(self, pending: PendingJob) -> list[ServerRecord]:
        """The nodes with room for it now. A peer's come in only if ours are too few."""
        index, now = self._index, time.monotonic()
        found = index.select(pending.query.filters, index.names_of("node"))
        want = pending.want
        nodes = [it for it in found if not it.obstacle(want, now, self.taken(it, want.inside))]
        ours = [node for node in nodes if not index.sources[node.name].is_peer]
        return ours if pending.alone or len(ours) >= pending.query.num else nodes

    def taken(self, node: ServerRecord, inside: str = "") -> Amounts:
        """What has been asked of the node, and does not show in its record yet."""
        asked = self._asked.get(node.name)
        if not asked:
            return {}
        taken: Counter[str] = Counter()
        for job, grant in asked.items():
            if job not in node.grants and grant.inside == inside:
                taken.update(grant.amounts)
        return taken

    async def choose(
        self, pending: PendingJob, nodes: Sequence[ServerRecord] | None = None
    ) -> NodeChoice | None:
        """Rank `nodes`, or else all with room. None if they, or the policy's, are too few."""
        if len(self._index.records) > MANY_SERVERS:
            async with self._turn:  # one per turn of the loop, or a burst would delay heartbeats
                await asyncio.sleep(0)
        query, nodes = pending.query, self.candidates(pending) if nodes is None else nodes
        if len(nodes) < query.num:
            return None
        seen = {it.name: self.with_requests(it) for it in sorted(nodes, key=attrgetter("name"))}
        offered = [it.part(query.inside) if query.inside else it for it in seen.values()]
        names, reason, _ = await self._placement.rank(query, pending.want.user, offered)
        if len(names) < query.num:
            pending.declined = reason
            return None
        names.sort(key=lambda it: seen[it].must_preempt(pending.want))
        if query.preferred:
            names.sort(key=lambda it: -sum(term.holds(seen[it].info) for term in query.preferred))
        self._count_on(pending, names[: query.num])
        return NodeChoice(pending, names, reason)

    def drop(self, choice: NodeChoice) -> None:
        self._stop_counting_on(choice.pending, choice.nodes[: choice.pending.query.num])

    async def reserve(self, choice: NodeChoice) -> Placed | None:
        """Ask the nodes, and replace each that refuses with the next.

        After None the ticket can be used again. After EHOSTDOWN the home must ask with another.
        """
        pending, num = choice.pending, choice.pending.query.num
        granted: dict[str, Amounts] = {}
        asking, spare = choice.nodes[:num], choice.nodes[num:]
        unsure: set[str] = set()  # they may hold a reservation that will not be used
        try:
            for rounds_left in range(CONTENTION_ROUNDS + len(spare), 0, -1):
                unsure.update(asking)
                offers = await self._ask(pending, asking)
                granted |= {name: it.granted for name, it in offers.items() if it.granted}
                unsure -= offers.keys()
                if not (missing := num - len(granted)):
                    if unsure:
                        self._tasks.start(self._give_back(pending, unsure))
                    return _placed(choice, granted, self._index)
                asking, spare = spare[:missing], spare[missing:]
                contended = [name for name, offer in offers.items() if offer.contended]
                if len(asking) + len(contended) < missing or rounds_left == 1:
                    break
                if len(asking) < missing:
                    asking += contended[: missing - len(asking)]
                    await asyncio.sleep(CONTENTION_PAUSE_S)
                self._count_on(pending, asking)
        except BaseException:
            self._tasks.start(self._give_back(pending, {*granted, *unsure}))
            raise
        # A Kill that is still on its way could end a later reservation under the same ticket.
        if error := await self._give_back(pending, {*granted, *unsure}):
            raise error
        return None

    async def close(self) -> None:
        await self._tasks.close()

    async def _ask(self, pending: PendingJob, names: list[str]) -> dict[str, Reserved]:
        age_s = time.monotonic() - pending.submitted
        request = Reserve(pending.ticket, pending.want, age_s, pending.query.num > 1)
        try:
            answers = await self._mesh.scatter(names, request, Caller(pending.want.user))
        finally:
            self._stop_counting_on(pending, names)
        return {name: offer for name, offer in answers.items() if isinstance(offer, Reserved)}

    async def _give_back(self, pending: PendingJob, names: set[str]) -> OSError | None:
        """Returns the error of a node that may not have got the message."""
        answers = await self._mesh.scatter(names, Kill(pending.ticket), Caller(pending.want.user))
        errors = (it for it in answers.values() if isinstance(it, OSError))
        return next((it for it in errors if it.errno == errno.EHOSTDOWN), None)

    def _count_on(self, pending: PendingJob, names: Iterable[str]) -> None:
        for node in filter(None, map(self._index.records.get, names)):
            want = pending.want
            ends = time.monotonic() + want.time_s
            grant = GrantSummary(
                want.user, node.share(want), ends, want.inside, want.spot, want.app
            )
            self._asked.setdefault(node.name, {})[want.job] = grant

    def _stop_counting_on(self, pending: PendingJob, names: Iterable[str]) -> None:
        for name in names:
            if asked := self._asked.get(name):
                asked.pop(pending.want.job, None)
                if not asked:
                    del self._asked[name]

    def with_requests(self, node: ServerRecord) -> ServerRecord:
        """The node as a policy should see it, so that a burst of jobs is placed like a series."""
        if node.name not in self._asked:
            return node
        taken = self.taken(node)
        free = {f"{counter}_free": str(node.free(counter) - it) for counter, it in taken.items()}
        grants = self._asked[node.name] | node.grants
        return ServerRecord(node.name, node.info | free, grants, node.holds, node.facts)


def _placed(choice: NodeChoice, granted: dict[str, Amounts], index: Index) -> Placed:
    pending = choice.pending
    least = {key: min(it[key] for it in granted.values()) for key in pending.want.amounts}
    time_s = None if pending.want.time_s == NEVER else pending.want.time_s
    nodes = filter(None, map(index.records.get, granted))
    system = joint_configuration(node.info for node in nodes) if pending.want.app else ""
    return Placed(
        pending.ticket, tuple(granted), least, choice.reason, time_s, pending.queue, system
    )

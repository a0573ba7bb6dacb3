"""Asking providers for nodes when jobs find no room, and giving idle nodes back."""

import asyncio
import errno
import logging
import math
import time
from collections.abc import Sequence
from itertools import islice

from uemfs.model.query import Query, parse
from uemfs.model.record import Patch, ServerRecord
from uemfs.model.units import format_count
from uemfs.peer import uptime
from uemfs.peer.concurrency import Changes
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.provided import NodeLeft
from uemfs.registry.placing.reserver import PendingJob, Reserver
from uemfs.registry.providers.context import ProviderContext
from uemfs.registry.providers.demand import Capacity, Filling
from uemfs.registry.providers.interface import Declined, Provider, spell_duration
from uemfs.registry.providers.lifecycle import AllocationLifecycle
from uemfs.registry.providers.pool import AtLimit, Pool, Unsuitable, describe
from uemfs.registry.queue.candidates import kept_for_interactive_work
from uemfs.registry.queue.service import JobQueue

REST_S = 0.05  # between rounds, or ten times as long as one took
SETTLE_S = 0.5
LEAST_IDLE_S = 0.25  # a job may be on its way

log = logging.getLogger(__name__)


class Providers:
    def __init__(
        self,
        context: ProviderContext,
        providers: Sequence[Provider],
        queue: JobQueue,
        placer: Reserver,
    ) -> None:
        self._context, self._index, self._queue, self._placer = (
            context,
            context.index,
            queue,
            placer,
        )
        self._pools = {it.settings.name: Pool(context, it) for it in providers}
        self._remarks: dict[str, str] = {}  # by job: what is being done for it, or why nothing is
        self._asked, self._answered = 1, 0  # rounds
        self._is_halting = False
        self._changes = Changes()
        context.index.declared = context.index.declared.union(
            *(it.settings.counters for it in providers)
        )
        context.reconsider = queue.on_round = self._reconsider
        context.index.on_record.append(self._node_changed)
        context.mesh.serve(NodeLeft, self._hear_farewell)
        self._recover()
        context.tasks.start(self._decide_forever())

    def lease_of(self, node: str) -> AllocationLifecycle:
        """Raises EPERM."""
        if not (found := self._holder(self._index.records.get(node))):
            raise OSError(errno.EPERM, f"no provider of this registry has supplied {node}")
        return found[1]

    async def remarks(self) -> dict[str, str]:
        if self._answered < (asked := self._asked):
            await self._changes.until(lambda: self._answered >= asked, SETTLE_S)
        return self._remarks

    async def explain(self, query: Query, user: str, lacking: int) -> tuple[list[str], str]:
        """The latest decisions, and what is or would be done for such a job."""
        remarks, kinds = await self.remarks(), self._queue.kinds_wanting_nodes()
        alike = (it for it in kinds if (it[0].query, it[0].want.user) == (query, user))
        jobs = (order.want.job for orders in alike for order in orders)
        remark = next(filter(None, map(remarks.get, jobs)), "")
        if not remark and lacking > 0:
            remark = self._prospect(query, user, lacking)
        return list(self._context.decisions), remark

    def info(self) -> dict[str, str]:
        info: dict[str, str] = {}
        for pool in self._pools.values():
            coming = sum(len(lease.coming) for lease in pool.leases.values())
            is_asking = coming or self._answered < self._asked or not pool.is_surveyed
            facts = {"kind": pool.settings.kind, "limit": pool.provider.most_nodes}
            facts |= {"nodes": sum(len(it.serving) for it in pool.leases.values())}
            facts |= {"coming": coming}
            facts |= {"fault": "; ".join(dict.fromkeys(pool.faults))}
            facts |= {"state": "asking" if is_asking and (coming or not pool.faults) else "steady"}
            info |= {f"provider.{pool.name}.{key}": str(it) for key, it in facts.items()}
        return info

    async def halt(self) -> None:
        """Give everything back, as far as that can be done now."""
        self._is_halting = True
        for pool in self._pools.values():
            for lease in pool.leases.values():
                lease.end("its registry was halted", evict=False)
        for pool in self._pools.values():
            await pool.changes.until(lambda pool=pool: pool.leases.keys() <= pool.stuck)  # type: ignore[misc]

    async def close(self) -> None:
        """Allocations go on, to be found again."""
        self._index.on_record.remove(self._node_changed)
        await self._context.tasks.close()
        self._context.threads.shutdown(wait=False, cancel_futures=True)
        try:
            await self._context.save()
        except OSError as error:
            log.warning("%s", error.strerror)

    def _recover(self) -> None:
        entries = self._context.ledger.contents.entries
        for entry in list(entries):
            if pool := self._pools.get(entry.provider):
                pool.adopt(entry, is_new=False)
                pool.note(f"found {entry.allocation.name} again")
            else:
                log.warning("%s is no provider now; give back %s", entry.provider, entry.allocation)
                entries.remove(entry)

    def _holder(self, record: ServerRecord | None) -> tuple[Pool, AllocationLifecycle] | None:
        name = record.info.get("allocation", "") if record else ""
        pool = self._pools.get(name.rpartition("-")[0])
        lease = pool and pool.leases.get(name)
        return (pool, lease) if pool and lease and record and record.name in lease.nodes else None

    def _node_changed(self, record: ServerRecord, patch: Patch) -> None:
        if found := self._holder(record):
            pool, lease = found
            if patch.claims:
                lease.used_at, lease.has_served = uptime.now(), True
                pool.served(lease)
                self._reconsider()
            if patch.whole or "state" in patch.info:
                lease.changes.notify()

    async def _hear_farewell(self, farewell: NodeLeft, origin: Origin) -> None:
        self.lease_of(origin.server).hear_farewell(origin.server, farewell)
        if farewell.warnings:
            log.warning("the log of %s ends:\n%s", origin.server, farewell.warnings)

    def _reconsider(self) -> None:
        self._asked += 1
        self._changes.notify()

    async def _decide_forever(self) -> None:
        for pool in self._pools.values():
            pool.survey_if_due()
        while not self._is_halting:
            asked, now = self._asked, time.monotonic()
            due = self._decide(now)
            self._answered = asked
            self._changes.notify()
            if self._remarks or any(pool.leases for pool in self._pools.values()):
                await asyncio.sleep(max(REST_S, 10 * (time.monotonic() - now)))
            await self._changes.until(lambda: self._answered < self._asked, due - time.monotonic())

    def _decide(self, now: float) -> float:
        """One round. Returns when the next is due if nothing happens."""
        waiting, cramped, needed = (
            self._queue.kinds_wanting_nodes(),
            set[Pool](),
            set[AllocationLifecycle](),
        )
        for pool in self._pools.values():
            pool.misfits.keep_only({alike[0].query.terms for alike in waiting})
            if waiting or pool.staying < pool.settings.keep or not pool.is_surveyed:
                pool.survey_if_due()
            self._keep_up(pool)
        rooms, self._remarks = self._rooms() if waiting else [], {}
        for alike in waiting:
            filling = Filling(alike, now)
            filling.pour_into(rooms)
            refusals = self._provide(filling, rooms)
            cramped.update(pool for pool, it in refusals.items() if isinstance(it, AtLimit))
            jobs = (order.want.job for order in alike)
            for count, used in filling.used:
                needed.update(filter(None, (room.lease for room in used)))
                self._remarks |= dict.fromkeys(islice(jobs, count), _awaited(used))
            self._remarks |= dict.fromkeys(jobs, _telling(refusals))
        dues = [now + self._give_back(it, needed, it in cramped) for it in self._pools.values()]
        return min(*dues, *(pool.next_change(now) for pool in self._pools.values()))

    def _rooms(self) -> list[Capacity]:
        """The cluster's own nodes first, then those provided, then those on their way."""
        index, seen = self._index, self._placer.as_promised
        kept = kept_for_interactive_work(index, self._queue.kept_nodes())
        names = (it for it in index.names_of("node") if it not in kept)
        ours = (index.records[it] for it in names if not index.sources[it].is_peer)
        leases = [(pool, lease) for pool in self._pools.values() for lease in pool.leases.values()]
        return [
            *(Capacity(seen(it)) for it in ours if it.state == "up" and not self._holder(it)),
            *(Capacity(seen(it), lease) for _, lease in leases for it in lease.serving),
            *(room for pool, lease in leases for room in _promised(pool, lease)),
        ]

    def _provide(self, filling: Filling, rooms: list[Capacity]) -> dict[Pool, Declined]:
        """Ask the providers in turn. Returns why each will do no more."""
        order, refusals = filling.order, {}
        for pool in self._pools.values():
            try:
                while left := filling.left:
                    added = self._ask(pool, order, order.query.num - len(filling.spare), left)
                    rooms += added
                    filling.pour_into(added)
                    if filling.left == left:
                        raise Declined("its nodes would not take the job")
            except Declined as refusal:
                refusals[pool] = refusal
        return refusals

    def _ask(self, pool: Pool, order: PendingJob, nodes: int, jobs: int) -> list[Capacity]:
        query, want = order.query, order.want
        why = f"since {format_count(jobs, 'job')} for {query} found no room"
        offers = pool.propose(query, want.user, want.time_s, nodes, jobs)
        leases = [pool.open(offer, query, want.time_s, why) for offer in offers]
        return [room for lease in leases for room in _promised(pool, lease)]

    def _keep_up(self, pool: Pool) -> None:
        anything, keep = parse(()), pool.settings.keep
        try:
            while pool.staying < keep:
                for offer in pool.propose(anything, "", math.inf, 1, 1):
                    pool.open(offer, anything, math.inf, f"since it keeps {keep}")
        except Declined:
            pass  # a failure has been noted, and the end of its rest brings another round

    def _give_back(self, pool: Pool, needed: set[AllocationLifecycle], is_cramped: bool) -> float:
        """Returns how long it is until the next will have been idle for long enough."""
        idle_s, staying, now, due = pool.settings.idle_s, pool.staying, uptime.now(), math.inf
        why = f"nothing needed it for {spell_duration(idle_s)}"
        if is_cramped:
            idle_s, why = 0, "it was idle, and other jobs need nodes of another kind"
        for lease in sorted(pool.leases.values(), key=lambda lease: lease.used_at):
            records = map(self._placer.as_promised, filter(None, map(lease.record, lease.staying)))
            if lease in needed or lease.is_missed or any(record.claims for record in records):
                lease.used_at = now
            elif lease.staying and staying - len(lease.staying) >= pool.settings.keep:
                staying -= len(lease.staying)
                if now >= lease.used_at + max(idle_s, LEAST_IDLE_S):
                    lease.give_back(why)
                due = min(due, lease.used_at + max(idle_s, LEAST_IDLE_S))
        return due - now

    def _prospect(self, query: Query, user: str, nodes: int) -> str:
        if query.spot or query.inside:
            return "providers are not asked for spot or in= jobs"
        refusals = {}
        for pool in self._pools.values():
            try:
                offers = pool.propose(query, user, query.time_s or math.inf, nodes, 1)
            except Declined as refusal:
                refusals[pool] = refusal
            else:
                asked = ", ".join(map(describe, offers[:3])) + ", ..." * (len(offers) > 3)
                return f"{pool.name}: for a job in wait/ or queue/, it would ask for {asked}"
        return _telling(refusals)


def _telling(refusals: dict[Pool, Declined]) -> str:
    telling = {pool: it for pool, it in refusals.items() if not isinstance(it, Unsuitable)}
    return "; ".join(f"{pool.name}: {it}" for pool, it in (telling or refusals).items())


def _promised(pool: Pool, lease: AllocationLifecycle) -> list[Capacity]:
    offer = lease.entry.allocation.offer
    return [Capacity(pool.expected(offer, name), lease, is_coming=True) for name in lease.coming]


def _awaited(rooms: list[Capacity]) -> str:
    leases = dict.fromkeys(room.lease for room in rooms if room.is_coming)
    return "; ".join(
        f"{it.entry.provider}: {it.name} is on its way"
        + (f" ({it.progress.words})" if it.progress.words else "")
        for it in list(filter(None, leases))[:3]
    )

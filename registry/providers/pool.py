"""One provider's allocations: its limits, its rests after failures, and its decisions."""

import logging
import math
import time
from typing import NamedTuple

from uemfs.model.query import Query, Terms
from uemfs.model.record import ServerRecord
from uemfs.model.units import format_count, format_size
from uemfs.peer.concurrency import Changes
from uemfs.peer.identity import Identity
from uemfs.registry.providers.context import ProviderContext, blame
from uemfs.registry.providers.hosts import node_name
from uemfs.registry.providers.interface import (
    MARGIN_S,
    Allocation,
    Declined,
    Need,
    Offer,
    Progress,
    Provider,
    expected,
    spell_duration,
    unmet,
)
from uemfs.registry.providers.lifecycle import AllocationLifecycle
from uemfs.registry.providers.misfits import Misfits
from uemfs.registry.providers.store import AllocationRecord

LOOK_S = (0.5, 30.0)  # between looks at the allocations: after a change, and at the longest
SURVEY_S = 300.0
MAX_BACKOFF_S = 600.0

log = logging.getLogger(__name__)


class AtLimit(Declined):
    """Giving other nodes back would help."""


class Unsuitable(Declined):
    """Not worth telling, if another provider has more to say."""


class Rest(NamedTuple):
    until: float
    pause_s: float
    why: str


class Pool:
    def __init__(self, context: ProviderContext, provider: Provider) -> None:
        self.context, self.provider, self.settings = context, provider, provider.settings
        self.name = provider.settings.name
        self.leases: dict[str, AllocationLifecycle] = {}
        self.stuck: set[str] = set()  # allocations that could not be given back
        self.misfits = Misfits()
        self.changes = Changes()
        self.is_surveyed = False
        self._rests: dict[str, Rest] = {}  # by host, or by the terms of jobs; "" is the survey's
        self._survey_due = 0.0  # infinite while one is under way
        self._look_s = LOOK_S[0]
        self._look_due = math.inf
        context.tasks.start(self._follow())

    @property
    def staying(self) -> int:
        return sum(len(lease.staying) for lease in self.leases.values())

    @property
    def faults(self) -> list[str]:
        return [rest.why for rest in self._rests.values()]

    def next_change(self, now: float) -> float:
        return min((it.until for it in self._rests.values() if it.until > now), default=math.inf)

    def propose(self, query: Query, user: str, time_s: float, nodes: int, jobs: int) -> list[Offer]:
        """Allocations that make up that many nodes. Nothing is asked for yet. Raises Declined."""
        if user and not Identity("", "node", self._users()).covers(user):
            raise Declined(f"its nodes would not serve {user}")
        if nodes > (most := self.provider.most_nodes):
            raise Declined(f"{format_count(nodes, 'node')} are lacking, and its limit is {most}")
        if not self.is_surveyed:
            raise Declined(self._resting("") or "it is finding out what there is")
        if not self.provider.hosts and (why := self.misfits.refusal(query.terms)):
            raise Declined(why)
        now, offers = time.monotonic(), list[Offer]()
        taken = {key for key, rest in self._rests.items() if rest.until > now}
        taken |= {lease.entry.allocation.offer.host for lease in self.leases.values()}
        taken |= self.misfits.hosts(query.terms)
        while (lacking := nodes - sum(offer.nodes for offer in offers)) > 0:
            offers.append(self._offer(Need(query, time_s, lacking, jobs, taken)))
            taken.add(offers[-1].host)
        held = sum(len(lease.nodes) for lease in self.leases.values())
        if held + sum(offer.nodes for offer in offers) > most:
            raise AtLimit(f"it has {format_count(held, 'node')} already, and its limit is {most}")
        return offers

    def open(self, offer: Offer, query: Query, time_s: float, why: str) -> AllocationLifecycle:
        contents, context = self.context.ledger.contents, self.context
        contents.last += 1
        name = f"{self.name}-{contents.last}"
        nodes = tuple(f"{name}-{rank}" for rank in range(offer.nodes))
        if offer.nodes == 1:
            nodes = (node_name(offer.host) if offer.host else name,)
        allocation = Allocation(name, f"uemfs-{context.incarnation}-{name}", nodes, offer)
        entry = AllocationRecord(
            self.name, allocation, query.terms, time_s if time_s < math.inf else None
        )
        contents.entries.append(entry)
        self.note(f"asked for {name}, {describe(offer)}, {why}")
        return self.adopt(entry, is_new=True)

    def adopt(self, entry: AllocationRecord, is_new: bool) -> AllocationLifecycle:
        async def run() -> None:
            await lease.run()
            del self.leases[lease.name]
            self.stuck.discard(lease.name)
            self.context.ledger.contents.entries.remove(entry)
            self.context.save_soon()
            self.context.reconsider()
            self.changes.notify()

        lease = self.leases[entry.allocation.name] = AllocationLifecycle(self, entry, is_new)
        self.context.tasks.start(run())
        self.look_soon()
        return lease

    def expected(self, offer: Offer, name: str) -> ServerRecord:
        return expected(self.settings, offer, name, self._users())

    def write_off(self, lease: AllocationLifecycle, rests: bool) -> None:
        why, key = lease.entry.ending, _key(lease.entry.allocation.offer, lease.entry.terms)
        rest = f" and rests {spell_duration(self._rest(key, why))}" if rests else ""
        self.note(f"wrote off {lease.name}{rest}: {why}")

    def stop_failed(self, lease: AllocationLifecycle) -> None:
        self.stuck.add(lease.name)
        self.changes.notify()

    def served(self, lease: AllocationLifecycle) -> None:
        """A job has been placed on it, so earlier failures no longer count."""
        self._rests.pop(_key(lease.entry.allocation.offer, lease.entry.terms), None)
        self.misfits.forgive(lease.entry.terms)

    def longer(self, pause_s: float) -> float:
        return max(min(2 * pause_s, MAX_BACKOFF_S), self.settings.backoff_s)

    def note(self, decision: str) -> None:
        self.context.note(self.name, decision)

    def look_soon(self) -> None:
        self._look_s = LOOK_S[0]
        self._look_due = min(self._look_due, time.monotonic() + self._look_s)
        self.changes.notify()

    def survey_if_due(self) -> None:
        if time.monotonic() >= self._survey_due:
            self._survey_due = math.inf
            self.context.tasks.start(self._survey())

    def _offer(self, need: Need) -> Offer:
        try:
            offer = self.provider.offer(need)
        except Declined as refusal:
            resting = next(filter(None, map(self._resting, self.provider.hosts)), "")
            cause = self.misfits.latest(need.query.terms) or resting
            raise Declined(f"{refusal}: {cause}" if cause else str(refusal)) from None
        except Exception as error:
            raise Declined(blame(error)) from None
        if offer.nodes < 1:
            raise Declined("it offers no nodes")
        name = node_name(offer.host) if offer.host else ""
        if term := unmet(need.query, self.expected(offer, name)):
            raise Unsuitable(f"its nodes would not satisfy {term}")
        if offer.time_s and offer.time_s - MARGIN_S < need.time_s < math.inf:
            raise Declined(
                f"the job may run for {spell_duration(need.time_s)}, and an allocation lasts"
                f" {spell_duration(offer.time_s)}, of which {spell_duration(MARGIN_S)} is for"
                " starting and leaving"
            )
        if resting := self._resting(_key(offer, need.query.terms)):
            raise Declined(resting)
        return offer

    def _users(self) -> tuple[str, ...]:
        context = self.context
        is_one = self.provider.is_personal and context.own_user
        return (context.own_user,) if is_one else context.issuer.users

    def _rest(self, key: str, why: str) -> float:
        now = time.monotonic()
        self._rests = {k: it for k, it in self._rests.items() if it.until + MAX_BACKOFF_S > now}
        last = self._rests.get(key, Rest(0, 0, ""))
        pause_s = last.pause_s if last.until > now else self.longer(last.pause_s)
        self._rests[key] = Rest(now + pause_s, pause_s, why)
        return pause_s

    def _resting(self, key: str) -> str:
        rest = self._rests.get(key)
        if not rest or rest.until <= time.monotonic():
            return ""
        return f"{rest.why}; it tries again after {spell_duration(rest.pause_s)}"

    async def _survey(self) -> None:
        pause_s = SURVEY_S
        try:
            await self.context.call(self.provider.survey)
            self.is_surveyed = True
            self._rests.pop("", None)
        except OSError as error:
            pause_s = self._rest("", str(error.strerror))
            log.warning("%s: %s", self.name, error.strerror)
        self._survey_due = time.monotonic() + pause_s - 0.1  # before the rest's end is acted on
        self.context.reconsider()

    async def _follow(self) -> None:
        """A batch system tells nobody, so it is asked, ever more rarely while nothing changes."""
        while True:
            while (left_s := self._look_due - time.monotonic()) > 0:
                await self.changes.next(max(left_s, 0.001))
            self._look_s = min(1.5 * self._look_s, LOOK_S[1])
            self._look_due = time.monotonic() + self._look_s if self.leases else math.inf
            leases = [it for it in self.leases.values() if it.is_started and it.staying]
            allocations = [lease.entry.allocation for lease in leases]
            try:
                found = await self.context.call(self.provider.follow, allocations) if leases else {}
            except OSError as error:  # which says nothing of the allocations
                log.warning("%s: %s", self.name, error.strerror)
                continue
            for lease in leases:
                if (progress := found.get(lease.name, Progress("running"))) != lease.progress:
                    lease.progress = progress
                    lease.changes.notify()


def describe(offer: Offer) -> str:
    sizes = (
        f"{key}={format_size(amount) if key == 'mem' else amount}"
        for key, amount in offer.amounts.items()
    )
    tags = (f"{key}={value}" if value else key for key, value in offer.tags.items())
    length = [f"time={spell_duration(offer.time_s)}"] if offer.time_s else []
    nodes = offer.host or format_count(offer.nodes, "node")
    return f"{nodes} with {' '.join([*tags, *sizes, *length])}"


def _key(offer: Offer, terms: Terms) -> str:
    """What rests after a failure, so that one bad host or request holds up no other."""
    return offer.host or repr(terms)

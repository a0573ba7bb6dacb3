"""One allocation, from asking for it until nothing of it is left."""

import asyncio
import logging
import math
import time
from typing import Protocol

from msgspec.structs import replace

from uemfs.model.query import as_tests, parse
from uemfs.model.record import ServerRecord
from uemfs.model.term_table import FIRST_TERMS, TERMS
from uemfs.peer import uptime
from uemfs.peer.concurrency import Changes
from uemfs.peer.messages.provided import Leave, NodeLeft
from uemfs.peer.messages.server import Forgotten
from uemfs.registry.providers.context import ProviderContext
from uemfs.registry.providers.interface import Oversized, Progress, Provider, spell_duration, unmet
from uemfs.registry.providers.mismatches import Mismatches
from uemfs.registry.providers.store import AllocationRecord

REJOIN_S = 4.0  # for nodes to find a registry that has just started
CUT_OFF_S = 15.0  # for a link to end once its certificate is revoked

log = logging.getLogger(__name__)


class AllocationOwner(Protocol):
    """What an allocation needs of its `Pool`."""

    context: ProviderContext
    provider: Provider
    mismatches: Mismatches

    def note(self, decision: str) -> None: ...
    def note_failure(self, allocation: "AllocationLifecycle", backs_off: bool) -> None: ...
    def stop_failed(self, allocation: "AllocationLifecycle") -> None: ...
    def next_backoff(self, pause_s: float) -> float: ...
    def poll_soon(self) -> None: ...


class AllocationLifecycle:
    """Its times are on the clock of `uptime`, so that a stopped registry gives nothing up."""

    def __init__(self, pool: AllocationOwner, entry: AllocationRecord, is_new: bool) -> None:
        self.entry, self.name, self.nodes = entry, entry.allocation.name, entry.allocation.nodes
        self.offer = entry.allocation.offer
        self.is_started = not is_new
        self.progress = Progress("waiting")
        self.used_at = uptime.now()
        self.has_served = not is_new  # any job, as far as is known
        self.changes = Changes()
        self._pool, self._context, self._settings = pool, pool.context, pool.provider.settings
        self._rejoined_by = 0 if is_new else self.used_at + REJOIN_S
        self._running_since = math.inf
        self._down_since: dict[str, float] = {}
        self._is_planned = True  # whether the nodes that have left were meant to
        self._is_seen = is_new  # by this daemon; an end before that is no reason to back off
        self._has_failed = False
        self._evicts = True

    @property
    def staying(self) -> list[str]:
        return [] if self.entry.ending else [it for it in self.nodes if it not in self.entry.gone]

    @property
    def coming(self) -> list[str]:
        """Those yet to join, or to find this registry again."""
        is_early = uptime.now() < self._rejoined_by
        return [
            name
            for name in self.staying
            if name not in self.entry.joined or (is_early and not self.record(name))
        ]

    @property
    def serving(self) -> list[ServerRecord]:
        return [record for record in self.records if record.name in self.entry.joined]

    @property
    def has_absent_node(self) -> bool:
        """Whether a node that has joined is away. Jobs may be running on it."""
        return any(name in self.entry.joined and not self.record(name) for name in self.staying)

    @property
    def records(self) -> list[ServerRecord]:
        """Of the nodes that are staying and not down."""
        return list(filter(None, map(self.record, self.staying)))

    def record(self, name: str) -> ServerRecord | None:
        """Of one of its nodes, if that is not down."""
        record = self._context.index.records.get(name)
        is_ours = record and record.info.get("allocation") == self.name
        return record if record and is_ours and record.state != "down" else None

    def end(self, why: str, is_failure: bool = False, evict: bool = True) -> None:
        if not self.entry.ending:
            self.entry.ending, self._evicts = why, evict
            self._has_failed = is_failure
            if is_failure:
                self._pool.note_failure(self, backs_off=self._is_seen)
            self._context.reconsider()
            self.changes.notify()

    def give_back(self, why: str) -> None:
        """Unless a node turns out to be busy."""
        self.used_at = uptime.now()
        if up := list(filter(self.record, self.staying)):
            self._context.tasks.start(self._context.mesh.scatter(up, Leave(why, if_idle=True)))
        else:
            self.end(why)

    def node_left(self, name: str, message: NodeLeft) -> None:
        self._lose(name, message.why, message.is_planned)
        self.changes.notify()

    async def run(self) -> None:
        if not self.is_started:
            await self._start()
        while not self.entry.ending:
            due = self._review(uptime.now())
            if not self.entry.ending:
                await self.changes.next(max(due - uptime.now(), 0.01))
        self._context.save_soon()
        await self._dismiss_nodes()
        await self._stop()
        if not self._has_failed:
            self._pool.note(f"gave back {self.name}: {self.entry.ending}")
            if self.entry.joined and not self.has_served:
                self._pool.mismatches.add(self.entry.terms, f"{self.name} joined, but took no job")
        await self._revoke_certificates()

    async def _start(self) -> None:
        context, entry, provider = self._context, self.entry, self._pool.provider
        try:
            issue = context.config.issuer.bundle
            entry.serials, bundle = await context.call(issue, provider, entry.allocation)
            await context.save()
            handle = await context.call(provider.start, entry.allocation, bundle)
        except OSError as error:
            return self.end(str(error.strerror), is_failure=not isinstance(error, Oversized))
        entry.allocation, self.is_started = replace(entry.allocation, handle=handle or ""), True
        context.save_soon()
        return self._pool.poll_soon()

    def _review(self, now: float) -> float:
        """Act on how things stand, and say when to look again if nothing happens."""
        entry, due = self.entry, math.inf
        for name in self.nodes:
            if record := self.record(name):
                self._down_since.pop(name, None)
                self._is_seen = True
                if name not in entry.joined:
                    self._node_joined(record, now)
            elif name in entry.gone:
                self._forget(name)
            elif name in entry.joined:
                due = min(due, self._check_absent(name, now))
        if self.progress.stage == "running" or entry.joined:
            self._running_since = min(self._running_since, now)
        stage, is_silent = self.progress.stage, not (self.serving or now < self._rejoined_by)
        if self.staying and (stage in ("ended", "oversized") or (stage == "missing" and is_silent)):
            self.end(self.progress.words, is_failure=stage != "oversized")
        elif not self.staying:
            self.end(next(reversed(entry.gone.values()), ""), is_failure=not self._is_planned)
        elif absent := [name for name in self.staying if name not in entry.joined]:
            patience_s = self._settings.patience_s
            due = min(due, self._running_since + patience_s)
            if now >= self._running_since + patience_s:
                self.end(f"{absent[0]} did not join within {spell_duration(patience_s)}", True)
        self._context.reconsider()
        return min(due, self._rejoined_by) if now < self._rejoined_by else due

    def _node_joined(self, record: ServerRecord, now: float) -> None:
        entry = self.entry
        entry.joined.append(record.name)
        self.used_at = now
        self._context.save_soon()
        counters = self._context.index.counters
        try:
            query = parse(entry.terms, counters)
        except OSError:  # they were stored before one of their tags became a term
            query = parse(as_tests(entry.terms, TERMS.keys() - FIRST_TERMS), counters)
        term = unmet(query, record)
        if not term and entry.limit_s and time.monotonic() + entry.limit_s > record.facts.ends:
            term = f"time={spell_duration(entry.limit_s)}"
        if term:
            why = f"{record.name} has joined, but does not satisfy {term}"
            self._pool.mismatches.add(entry.terms, why, record.info.get("host", ""))
            self.end(why, is_failure=True)
        elif len(entry.joined) == len(self.nodes):
            self._pool.note(f"{self.name} has joined")

    def _check_absent(self, name: str, now: float) -> float:
        """When a node that is down is to be given up."""
        if name not in self._down_since:
            self._down_since[name] = now
            self._pool.poll_soon()
        if self._context.index.records[self._context.mesh.name].has_expired_certificate:
            self._down_since[name] = now  # no node can join until it is renewed
            return now + min(self._context.config.lost_after_s / 4, 1.0)
        away_s = max(self._context.config.lost_after_s, self._rejoined_by - now)
        if now < (deadline := self._down_since[name] + away_s):
            return deadline
        self._lose(name, f"it was away for {spell_duration(away_s)}", is_planned=False)
        self._forget(name)
        return math.inf

    def _lose(self, name: str, why: str, is_planned: bool) -> None:
        self.entry.gone.setdefault(name, why)
        self._is_planned &= is_planned
        self._context.save_soon()

    def _forget(self, name: str) -> None:
        record = self._context.index.records.get(name)
        if record and record.info.get("allocation") == self.name:
            why = self.entry.gone.get(name, self.entry.ending)
            self._context.known_servers.forget(Forgotten(name, f"its node {name} is gone: {why}"))

    async def _dismiss_nodes(self) -> None:
        def is_back() -> bool:
            return all(self.record(it) for it in self.entry.joined if it not in self.entry.gone)

        await self.changes.until(is_back, self._rejoined_by - uptime.now())
        if up := list(filter(self.record, self.nodes)):
            request = Leave(self.entry.ending, if_idle=False, evict=self._evicts)
            await self._context.mesh.scatter(up, request)
            await self._await_nodes_down(self._context.config.leave_s)

    async def _stop(self) -> None:
        context, pause_s = self._context, self._settings.backoff_s
        while True:
            for name in self.nodes:  # their jobs need not wait for the provider
                if not self.record(name):
                    self._forget(name)
            try:
                return await context.call(self._pool.provider.stop, self.entry.allocation)
            except OSError as error:
                self._pool.note(f"{self.name} cannot be given back yet: {error.strerror}")
                self._pool.stop_failed(self)
            await asyncio.sleep(pause_s)
            pause_s = self._pool.next_backoff(pause_s)

    async def _revoke_certificates(self) -> None:
        context = self._context
        try:
            if self.entry.serials:
                await context.call(context.config.issuer.authority.revoke, self.entry.serials)
        except OSError as error:
            log.warning("the certificates of %s stay valid: %s", self.name, error.strerror)
        await self._await_nodes_down(CUT_OFF_S)
        for name in self.nodes:
            self._forget(name)

    async def _await_nodes_down(self, timeout_s: float) -> None:
        await self.changes.until(lambda: not any(map(self.record, self.nodes)), timeout_s)

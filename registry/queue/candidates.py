"""The cluster as a discipline sees it: which nodes each kind of job could use."""

import time

from msgspec.structs import replace

from uemfs.model import live
from uemfs.model.record import Patch, ServerRecord
from uemfs.model.resources import NEVER, Hold
from uemfs.model.systems import MEASURED
from uemfs.policies.live_machine import Demand
from uemfs.policies.settings import PolicySettings
from uemfs.registry.index import Index
from uemfs.registry.matching import lack
from uemfs.registry.placing.reserver import PendingJob, Reserver

_MOST_REMEMBERED = 1000
_CHANGING = MEASURED | live.NODE_KEYS
_IRRELEVANT = _CHANGING - live.ROOM


def kept_for_interactive_work(index: Index, count: int) -> list[str]:
    """The last by name. A provider's nodes come for the waiting jobs, so they are not kept."""
    up = (it.name for it in index.own_nodes() if it.state == "up" and "allocation" not in it.info)
    return sorted(up)[-count:] if count else []


class Candidates:
    def __init__(self, index: Index, reserver: Reserver, epoch: int) -> None:
        self._index, self._reserver, self._epoch = index, reserver, epoch
        self.version = 0  # rises when earlier demands may be out of date
        self._suitable: dict[str, tuple[set[str], set[str]]] = {}  # by shape
        self._tested: set[str] = set()  # the keys on which those depend
        self._ending: set[str] = set()  # nodes whose allocations end

    def hear(self, patch: Patch) -> bool:
        """Whether the change could alter a decision."""
        steady = all(
            (key in _CHANGING or key.endswith("_free")) and key not in self._tested
            for key in patch.info
        )
        if patch.whole or patch.facts or not steady:
            ends = self._index.records[patch.name].facts.ends
            (self._ending.add if ends < NEVER else self._ending.discard)(patch.name)
            self._suitable.clear()
            self._tested.clear()
            self.version += 1
            return True
        matters = not patch.info.keys() <= _IRRELEVANT
        return matters or bool(patch.grants) or patch.holds is not None

    def demand(self, pending: PendingJob) -> Demand | None:
        """None if too few of the nodes that are up could serve it, even when idle."""
        query, want = pending.query, pending.want
        tests = [term.text for term in query.filters]
        shape = repr((want.user, want.amounts, want.whole, query.num, pending.alone, tests))
        if shape not in self._suitable:
            if len(self._suitable) >= _MOST_REMEMBERED:
                self._suitable.clear()
            self._suitable[shape] = self._nodes_for(pending)
        ours, theirs = self._suitable[shape]
        self._ending = {name for name in self._ending if name in self._index.records}
        ending, now = map(self._index.records.__getitem__, self._ending), time.monotonic()
        if too_brief := {it.name for it in ending if not it.outlasts(want, now)}:
            ours, shape = ours - too_brief, f"{shape} {want.time_s}"
        return Demand(shape, want, ours, theirs) if len(ours) >= query.num else None

    def records(self, settings: PolicySettings) -> dict[str, ServerRecord]:
        """With what is being reserved, without this queue's own holds, and ours first."""
        index = self._index
        names = sorted(index.names_of("node"), key=lambda it: (index.sources[it].is_peer, it))
        records = {name: self._reserver.with_requests(index.records[name]) for name in names}
        for name, record in records.items():
            if record.holds:
                others = tuple(hold for hold in record.holds if hold.epoch != self._epoch)
                records[name] = replace(record, holds=others)
        count, until = settings.kept_nodes(time.time())
        if count:
            now = time.monotonic()
            for_nobody = Hold(now - 1, now + until - time.time())
            for name in kept_for_interactive_work(index, count):
                records[name] = replace(records[name], holds=(*records[name].holds, for_nobody))
        return records

    def _nodes_for(self, pending: PendingJob) -> tuple[set[str], set[str]]:
        """Those to plan on, and a peer's that may be borrowed."""
        index, filters = self._index, pending.query.filters
        self._tested.update(term.key for term in filters)
        found = index.select(filters, index.names_of("node"))
        names = {it.name for it in found if it.state == "up" and not lack(it, pending.want)}
        ours = {name for name in names if not index.sources[name].is_peer}
        if pending.alone:
            return ours, set()
        return (ours, names - ours) if len(ours) >= pending.query.num else (names, set())

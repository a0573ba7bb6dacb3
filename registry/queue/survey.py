"""The cluster as a discipline's machine needs it: which nodes each kind of job could use."""

import time

from msgspec.structs import replace

from uemfs.model.record import Patch, Record
from uemfs.model.resources import Hold
from uemfs.model.systems import MEASURED
from uemfs.policies.nodes import Demand
from uemfs.policies.settings import Settings
from uemfs.registry.index import Index
from uemfs.registry.matching import lack
from uemfs.registry.placer import Order, Placer

_MOST_REMEMBERED = 20_000


class Survey:
    def __init__(self, index: Index, placer: Placer, epoch: int) -> None:
        self._index, self._placer, self._epoch = index, placer, epoch
        self._demands: dict[str, Demand | None] = {}  # by kind
        self._suitable: dict[object, tuple[set[str], set[str]]] = {}  # ours and the peers'
        self._tested: set[str] = set()  # the keys on which those depend

    def hear(self, patch: Patch) -> bool:
        """Whether the change could alter a decision."""
        steady = all(
            (key in MEASURED or key.endswith("_free")) and key not in self._tested
            for key in patch.info
        )
        if patch.whole or patch.facts or not steady:
            self._forget()
            return True
        return bool(patch.claims) or patch.holds is not None or not patch.info.keys() <= MEASURED

    def demand(self, kind: str, order: Order) -> Demand | None:
        """None if too few of the nodes that are up could serve it, even when idle."""
        if kind not in self._demands:
            if len(self._demands) >= _MOST_REMEMBERED:
                self._forget()
            ours, theirs = self._nodes_for(order)
            theirs = set() if order.alone else theirs
            if len(ours) < order.query.num:
                ours, theirs = ours | theirs, set()
            enough = len(ours) >= order.query.num
            self._demands[kind] = Demand(order.want, ours, theirs) if enough else None
        return self._demands[kind]

    def records(self, settings: Settings) -> dict[str, Record]:
        """With what is being reserved, without this queue's own holds, and ours first."""
        index = self._index
        names = sorted(index.names_of("node"), key=lambda it: (index.sources[it].is_peer, it))
        records = {name: self._placer.as_promised(index.records[name]) for name in names}
        for name, record in records.items():
            if record.holds:
                others = tuple(hold for hold in record.holds if hold.epoch != self._epoch)
                records[name] = replace(record, holds=others)
        count, until = settings.kept_nodes(time.time())
        if count:
            now = time.monotonic()
            for_nobody = Hold(now - 1, now + until - time.time())
            up = [it for it in names if records[it].state == "up" and not index.sources[it].is_peer]
            for name in up[-count:]:
                records[name] = replace(records[name], holds=(*records[name].holds, for_nobody))
        return records

    def _nodes_for(self, order: Order) -> tuple[set[str], set[str]]:
        index, filters, want = self._index, order.query.filters, order.want
        shape = want.user, *want.amounts.items(), *(term.text for term in filters)
        if shape not in self._suitable:
            self._tested.update(term.key for term in filters)
            found = index.select(filters, index.names_of("node"))
            names = {it.name for it in found if it.state == "up" and not lack(it, want)}
            theirs = {name for name in names if index.sources[name].is_peer}
            self._suitable[shape] = names - theirs, theirs
        return self._suitable[shape]

    def _forget(self) -> None:
        self._demands.clear()
        self._suitable.clear()
        self._tested.clear()

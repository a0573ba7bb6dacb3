"""The records of this server and of all beneath and beside it: a cache, rebuilt from below.

A server that moves is reported by two neighbours for a while. Each one's copy is kept apart,
and one copy is elected, so records are never merged.
"""

import sys
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from uemfs.model.query import COUNTERS
from uemfs.model.record import Patch, ServerRecord
from uemfs.model.terms import Term, Value
from uemfs.peer.channel import Channel
from uemfs.registry.nodes.bitmaps import Bitmap
from uemfs.registry.nodes.table import Measure, NodeTable
from uemfs.registry.tag_index import TagIndex


@dataclass(eq=False)
class RecordSource:
    """Where copies come from. With no channel, from this server itself or from its database."""

    channel: Channel | None = None
    is_peer: bool = False
    names: set[str] = field(default_factory=set)


class Index:
    def __init__(self) -> None:
        self.records: dict[str, ServerRecord] = {}
        self.sources: dict[str, RecordSource] = {}
        # Each hears of every change to an elected record. A `whole` patch carries only the name.
        self.on_record: list[Callable[[ServerRecord, Patch], None]] = []
        self.removals = 0
        self._declared = COUNTERS
        self._spares: dict[str, dict[RecordSource, ServerRecord]] = {}
        self._tags = TagIndex()
        self.nodes = NodeTable(self.records, self._tags)
        self._is_ours = Measure(lambda node: not self.sources[node.name].is_peer, ())

    @property
    def counters(self) -> frozenset[str]:
        of_nodes = self._tags.values("counters")
        return self._declared.union(map(str, of_nodes)) if of_nodes else self._declared

    def declare(self, counters: Iterable[str]) -> None:
        """Counters that only nodes yet to be provided may have."""
        self._declared = self._declared.union(counters)

    def values(self, key: str) -> Iterable[Value]:
        """Those that any server has."""
        return self._tags.values(key)

    def ours(self) -> Bitmap:
        """The nodes beneath this server, and not a peer's."""
        return self.nodes.where(self._is_ours)

    def matching(self, terms: Iterable[Term]) -> Bitmap:
        nodes = self.nodes.all
        for term in terms:
            nodes &= self.nodes.matching(term)
        return nodes

    def names_with(self, key: str) -> Set[str]:
        return self._tags.having_any(key)

    def names_of(self, kind: str) -> Set[str]:
        return self._tags.having("kind", kind)

    def own_nodes(self, among: Set[str] | None = None) -> list[ServerRecord]:
        """Those beneath this server, and not a peer's."""
        names = self.names_of("node") if among is None else self.names_of("node") & among
        return [self.records[name] for name in names if not self.sources[name].is_peer]

    def select(self, terms: Iterable[Term], among: Set[str]) -> Iterable[ServerRecord]:
        """The records that satisfy the terms, in no order. Use them before the next `await`."""
        to_test = []
        for term in terms:
            names = self._tags.matching(term)
            if names is None:
                to_test.append(term)
            else:
                among = among & names
        records = map(self.records.__getitem__, among)
        if not to_test:
            return records
        return (record for record in records if all(it.holds(record.info) for it in to_test))

    def apply(self, source: RecordSource, patch: Patch) -> None:
        name = patch.name
        if patch.whole:
            record = ServerRecord(name)
            patch.info = {sys.intern(key): value for key, value in patch.info.items()}
            record.apply(patch)
            source.names.add(name)
            self._spares.setdefault(name, {})[source] = record
        elif self.sources.get(name) is source:
            self._change(self.records[name], patch)
        elif spare := self._spares.get(name, {}).get(source):
            spare.apply(patch)
        if name in self._spares:
            self._elect(name)

    def lose(self, source: RecordSource) -> None:
        """All that it reported is down, as far as it is concerned."""
        source.channel = None
        for name in list(source.names):
            # Hand over before the loss shows, so that a server that has moved never seems down.
            if (spares := self._spares.get(name)) and self.sources[name] is source:
                self._install(name, *spares.popitem())
                if not spares:
                    del self._spares[name]
            if name in source.names:
                self.apply(source, Patch(name, {"state": "down"}))

    def remove(self, name: str) -> None:
        self.removals += 1
        self.nodes.replaced(name, self._take_out(name))

    def _take_out(self, name: str) -> ServerRecord | None:
        if record := self.records.pop(name, None):
            self.sources.pop(name).names.discard(name)
            for key, text in record.info.items():
                self._tags.remove(name, key, text)
        return record

    def _change(self, record: ServerRecord, patch: Patch) -> None:
        for key, text in patch.info.items():
            if key in record.info:
                self._tags.remove(record.name, key, record.info[key])
            if text is not None:
                self._tags.add(record.name, key, text)
        record.apply(patch)
        self.nodes.changed(patch)
        for listener in self.on_record:
            listener(record, patch)

    def _elect(self, name: str) -> None:
        """One that is up beats one that is down; else the elected one stays.

        A spare that is down is dropped, since a server that comes back is sent whole.
        """
        spares = self._spares.pop(name)
        for source, record in list(spares.items()):
            elected = self.records.get(name)
            revived = elected and elected.state == "down" and record.state != "down"
            if elected is None or revived or self.sources[name] is source:
                self._install(name, source, spares.pop(source))
            elif record.state == "down":
                source.names.discard(name)
                del spares[source]
        if spares:
            self._spares[name] = spares

    def _install(self, name: str, source: RecordSource, record: ServerRecord) -> None:
        earlier = self._take_out(name)
        self.records[name], self.sources[name] = record, source
        source.names.add(name)
        for key, text in record.info.items():
            self._tags.add(name, key, text)
        self.nodes.replaced(name, earlier)
        for listener in self.on_record:
            listener(record, Patch(name, whole=True))


def whole(record: ServerRecord) -> Patch:
    return Patch(
        record.name, dict(record.info), dict(record.grants), record.holds, record.facts, whole=True
    )

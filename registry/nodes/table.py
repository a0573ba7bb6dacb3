"""The nodes as rows in order of name, with a column for each thing that is often asked of them.

A column is computed when it is first asked for. After that, a change to a node only marks its row
in the columns that depend on what changed, and the next use of each brings it up to date.

A bitmap is good until a node joins or is forgotten, so use it before the next `await`.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from uemfs.model import live
from uemfs.model.query import COUNTERS
from uemfs.model.record import MAXJOBS, Patch, ServerRecord
from uemfs.model.systems import MEASURED
from uemfs.model.terms import Not, Term, WordTerm
from uemfs.model.units import quantity
from uemfs.registry.nodes.bitmaps import Bitmap, Column, NameSet, is_single, rows_of
from uemfs.registry.nodes.pending import PendingGrants
from uemfs.registry.tag_index import TagIndex

# What a column may depend on, besides keys of `info`. With GRANTS it sees the pending ones too.
GRANTS, HOLDS, FACTS = "*grants", "*holds", "*facts"
ANY_KEY, ANY_TAG = "*", "*tag"  # the latter leaves out the figures, which change all the time

_FIGURES = MEASURED | live.ROOM | {"cpus_used", *(f"{it}_free" for it in (*COUNTERS, MAXJOBS))}

MAX_COLUMNS = 128
FEW = 16  # rows, which are quicker to look at than to keep a column for
MAX_UNUSED_JOINS = 64  # after so many with no query between, computing the columns anew is quicker


@dataclass(frozen=True, eq=False)
class Measure:
    """What a column holds: a natural number, or a truth, for each node."""

    of: Callable[[ServerRecord], int]
    depends_on: tuple[str, ...]


@dataclass(eq=False, slots=True)
class _Kept:
    measure: Measure
    column: Column
    used: int = 0
    stale: set[str] = field(default_factory=set)


def keys_tested(term: Term) -> tuple[str, ...]:
    """A bare word may be any key or value, but only a number can be a figure's value."""
    if not isinstance(term, WordTerm):
        return (term.key,)
    return term.key, ANY_TAG if quantity(term.text) is None else ANY_KEY


class NodeTable:
    def __init__(self, records: Mapping[str, ServerRecord], tags: TagIndex) -> None:
        self.pending = PendingGrants(self._pending_changed)
        self._records, self._tags = records, tags
        self._names: list[str] = []
        self._is_shared = False  # someone else has that list, so it must be copied to change it
        self._all: Bitmap | None = 0
        self._kept: dict[Hashable, _Kept] = {}
        self._dependents: dict[str, list[_Kept]] = {}
        self._with_pending: dict[str, ServerRecord] = {}
        self._granting: dict[str, set[str]] = {}  # by job
        self._uses = self._unused_joins = 0

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: str) -> bool:
        return self._row(name) is not None

    @property
    def all(self) -> Bitmap:
        if self._all is None:
            self._all = (1 << len(self._names)) - 1
        return self._all

    def with_pending(self, name: str) -> ServerRecord:
        if name not in self.pending.by_node:
            return self._records[name]
        if name not in self._with_pending:
            self._with_pending[name] = self.pending.applied(self._records[name])
        return self._with_pending[name]

    # Between bitmaps and names

    def names(self, bitmap: Bitmap) -> Iterator[str]:
        return map(self._shared_names().__getitem__, rows_of(bitmap))

    def records(self, bitmap: Bitmap) -> Iterator[ServerRecord]:
        return map(self._records.__getitem__, self.names(bitmap))

    def name_set(self, bitmap: Bitmap) -> NameSet:
        return NameSet(self._shared_names(), bitmap)

    def is_current(self, names: NameSet) -> bool:
        """Whether no node has joined or been forgotten since it was made."""
        return names.names is self._names

    def bitmap(self, names: Collection[str]) -> Bitmap:
        """Of those that are nodes."""
        if isinstance(names, NameSet) and self.is_current(names):
            return names.bitmap
        if not names:
            return 0
        flags = bytearray(len(self._names) // 8 + 1)
        for name in names:
            if (row := self._row(name)) is not None:
                flags[row >> 3] |= 1 << (row & 7)
        return int.from_bytes(flags, "little")

    # Queries

    def where(self, measure: Measure) -> Bitmap:
        return self.column(measure).true

    def passing(self, test: Callable[[ServerRecord], object], among: Bitmap) -> Bitmap:
        """This looks at each of them."""
        return self.bitmap([it.name for it in self.records(among) if test(it)])

    def ascending(self, measure: Measure, among: Bitmap) -> Iterator[str]:
        """By the measure, and then by name."""
        rows = rows_of(among) if is_single(among) else self.column(measure).ascending(among)
        return map(self._shared_names().__getitem__, rows)

    def granting(self, job: str) -> Bitmap:
        return self.bitmap(self._granting.get(job, ()))

    def matching(self, term: Term) -> Bitmap:
        if isinstance(term, Not):
            return self.all ^ self.matching(term.term)
        key = type(term).__name__, term.text
        if key not in self._kept:
            names = self._tags.matching(term)
            if names is not None and len(names) <= FEW:
                return self.bitmap(names)
            if not isinstance(term, WordTerm) and not self._tags.values(term.key):
                return 0
            measure = Measure(lambda it: term.holds(it.info), keys_tested(term))
            known = None if names is None else list(map(names.__contains__, self._names))
            self._keep(key, measure, known)
        return self._current(self._kept[key]).true

    def column(self, measure: Measure) -> Column:
        return self._current(self._kept.get(measure) or self._keep(measure, measure))

    # Changes to the records

    def changed(self, patch: Patch) -> None:
        name, keys = patch.name, [*patch.info, ANY_KEY] if patch.info else []
        if not _FIGURES.issuperset(patch.info):
            keys.append(ANY_TAG)
        if patch.grants:
            keys.append(GRANTS)
            for job, grant in patch.grants.items():
                (self._grant_came if grant else self._grant_went)(name, job)
        if patch.holds is not None:
            keys.append(HOLDS)
        if patch.facts:
            keys.append(FACTS)
        if "kind" in patch.info:
            self.replaced(name, None)
        elif self._records[name].is_node:
            self._mark(name, keys)

    def replaced(self, name: str, earlier: ServerRecord | None) -> None:
        """The record of that name is new, or gone."""
        record, row = self._records.get(name), self._row(name)
        for job in earlier.grants if earlier else ():
            self._grant_went(name, job)
        self._with_pending.pop(name, None)
        if record and record.is_node:
            if row is None:
                self._insert(name)
            for job in record.grants:
                self._grant_came(name, job)
            for kept in self._kept.values():
                kept.stale.add(name)
        elif row is not None:
            del self._names_to_change()[row]
            for kept in self._kept.values():
                kept.column.delete(row)
                kept.stale.discard(name)

    def _pending_changed(self, name: str) -> None:
        if (record := self._records.get(name)) and record.is_node:
            self._mark(name, (GRANTS,))

    def _mark(self, name: str, keys: Iterable[str]) -> None:
        self._with_pending.pop(name, None)
        for key in keys:
            for kept in self._dependents.get(key, ()):
                kept.stale.add(name)

    def _grant_came(self, name: str, job: str) -> None:
        self._granting.setdefault(job, set()).add(name)

    def _grant_went(self, name: str, job: str) -> None:
        if names := self._granting.get(job):
            names.discard(name)
            if not names:
                del self._granting[job]

    def _insert(self, name: str) -> None:
        row = bisect_left(self._names, name)
        self._names_to_change().insert(row, name)
        self._unused_joins += 1
        if self._unused_joins > MAX_UNUSED_JOINS:
            self._kept, self._dependents = {}, {}
        for kept in self._kept.values():
            kept.column.insert(row)

    def _row(self, name: str) -> int | None:
        row = bisect_left(self._names, name)
        return row if row < len(self._names) and self._names[row] == name else None

    def _shared_names(self) -> list[str]:
        self._is_shared = True
        return self._names

    def _names_to_change(self) -> list[str]:
        if self._is_shared:
            self._names, self._is_shared = list(self._names), False
        self._all = None
        return self._names

    # Columns

    def _keep(self, key: Hashable, measure: Measure, values: list[bool] | None = None) -> _Kept:
        if len(self._kept) >= MAX_COLUMNS:
            unused = self._kept.pop(min(self._kept, key=lambda it: self._kept[it].used))
            for each in set(unused.measure.depends_on):
                self._dependents[each].remove(unused)
                if not self._dependents[each]:
                    del self._dependents[each]
        column = Column([*values] if values else self._measured(measure, self._names))
        kept = self._kept[key] = _Kept(measure, column)
        for each in set(measure.depends_on):
            self._dependents.setdefault(each, []).append(kept)
        return kept

    def _current(self, kept: _Kept) -> Column:
        self._uses = kept.used = self._uses + 1
        self._unused_joins = 0
        if stale := kept.stale:
            if len(stale) > FEW + len(self._names) // 4:
                kept.column = Column(self._measured(kept.measure, self._names))
            else:
                record, measure = self._reader(kept.measure), kept.measure.of
                for name in stale:
                    kept.column.set(bisect_left(self._names, name), measure(record(name)))
            stale.clear()
        return kept.column

    def _measured(self, measure: Measure, names: list[str]) -> list[int]:
        return list(map(measure.of, map(self._reader(measure), names)))

    def _reader(self, measure: Measure) -> Callable[[str], ServerRecord]:
        return self.with_pending if GRANTS in measure.depends_on else self._records.__getitem__

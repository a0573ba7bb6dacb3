"""Which servers have which values, so that a query need not read every record."""

from collections.abc import Iterable, Set

from uemfs.model.tags import comparable
from uemfs.model.terms import Between, OneOf, Term, Value, WordTerm, values_of

_NOBODY: Set[str] = frozenset()


class TagIndex:
    def __init__(self) -> None:
        self._names: dict[str, dict[Value, set[str]]] = {}
        # The last on each key: it costs a look at every value, and a listing follows a walk.
        self._ranges: dict[str, tuple[Between, Set[str]]] = {}

    def add(self, name: str, key: str, text: str) -> None:
        self._ranges.pop(key, None)
        by_value = self._names.setdefault(key, {})
        for value in values_of(key, text):
            by_value.setdefault(value, set()).add(name)

    def remove(self, name: str, key: str, text: str) -> None:
        self._ranges.pop(key, None)
        by_value = self._names[key]
        for value in values_of(key, text):
            by_value[value].discard(name)
            if not by_value[value]:
                del by_value[value]
        if not by_value:
            del self._names[key]

    def having(self, key: str, value: Value) -> Set[str]:
        return self._names.get(key, {}).get(value, _NOBODY)

    def having_any(self, key: str) -> Set[str]:
        return set().union(*self._names.get(key, {}).values())

    def values(self, key: str) -> Iterable[Value]:
        return self._names.get(key, ())

    def matching(self, term: Term) -> Set[str] | None:
        """The names for which the term holds, or None if only their records can tell."""
        by_value = self._names.get(term.key, {})
        match term:
            case OneOf():
                parts = [self.having(term.key, value) for value in term.values]
            case Between():
                parts = [self._within(term)] if by_value else []
            case WordTerm():
                parts = [self.having(key, comparable(key, term.text)) for key in self._names]
                parts += by_value.values()
            case _:
                return None
        parts = list(filter(None, parts))
        return parts[0] if len(parts) == 1 else set().union(*parts)

    def _within(self, term: Between) -> Set[str]:
        last = self._ranges.get(term.key)
        if not last or last[0] != term:
            parts = [it for value, it in self._names[term.key].items() if term.contains(value)]
            last = self._ranges[term.key] = term, set().union(*parts)
        return last[1]

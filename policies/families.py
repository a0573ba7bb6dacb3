"""Finding the kinds of waiting job that may fit, without trying each.

A family's kinds differ only in size: in nodes, time limit, or the amount of some counter. What does
not fit stays out if it grows, so one try at the least of each rules out a whole family, and a
bisection rules out its larger kinds.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from msgspec.structs import replace

from uemfs.model.query import Query
from uemfs.model.resources import NEVER, Want

Size = tuple[float, ...]

T = TypeVar("T")


def family_of(query: Query, want: Want) -> str:
    """No limit is not a longer limit, nor no `mem=` a smaller one: each has rules of its own."""
    counters = [counter for counter, amount in want.amounts.items() if amount]
    tests = [term.text for term in query.filters]
    return repr((want.user, tests, counters, want.whole, want.has_cpus, want.time_s == NEVER))


def size_of(query: Query, want: Want) -> Size:
    return query.num, want.time_s, *filter(None, want.amounts.values())


def resized(want: Want, size: Size) -> tuple[Want, int]:
    """What a job of the same family would want at that size, and of how many nodes."""
    num, time_s, *amounts = size
    counters = filter(want.amounts.get, want.amounts)
    asked = dict(zip(counters, map(int, amounts), strict=True))
    return replace(want, amounts=asked, time_s=time_s), int(num)


class Families(Generic[T]):
    """Something for each kind, such as its demand."""

    def __init__(self) -> None:
        self.by_kind: dict[str, T] = {}
        self._places: dict[str, tuple[Hashable, Size]] = {}
        self._orders: dict[Hashable, list[list[tuple[float, str]]]] = {}  # by each part of a size

    def put(self, kind: str, item: T, family: Hashable, size: Size) -> None:
        if self._places.get(kind) != (family, size):
            self.pop(kind)
            self._places[kind] = family, size
            orders = self._orders.setdefault(family, [[] for _ in size])
            for order, part in zip(orders, size, strict=True):
                insort(order, (part, kind))
        self.by_kind[kind] = item

    def pop(self, kind: str) -> T | None:
        if kind in self._places:
            family, size = self._places.pop(kind)
            for order, part in zip(self._orders[family], size, strict=True):
                del order[bisect_left(order, (part, kind))]
            if not self._orders[family][0]:
                del self._orders[family]
        return self.by_kind.pop(kind, None)

    def may_fit(self, fits: Callable[[T, Size], bool]) -> list[str]:
        """All the kinds that fit, and perhaps more. `fits` is given any item of the family."""
        found = []
        for orders in self._orders.values():
            item, least = self.by_kind[orders[0][0][1]], tuple(it[0][0] for it in orders)
            if not fits(item, least):
                continue
            fewest, count = orders[0], len(orders[0])
            for part, order in enumerate(orders):

                def is_too_large(entry: tuple[float, str]) -> bool:
                    size = (*least[:part], entry[0], *least[part + 1 :])  # noqa: B023
                    return size != least and not fits(item, size)  # noqa: B023

                if is_too_large(order[count - 1]):
                    fewest, count = order, bisect_left(order, True, 0, count, key=is_too_large)
            found += [kind for _, kind in fewest[:count]]
        return found

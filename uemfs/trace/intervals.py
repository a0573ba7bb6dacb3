"""Arithmetic on spans of time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import pairwise

Steps = list[tuple[float, float]]  # a value from each time on
Ranges = list[tuple[int, int]]  # (first, count)


def summed(spans: Iterable[tuple[float, float, float]]) -> Steps:
    """The sum over time of (begin, end, amount)."""
    changes: defaultdict[float, float] = defaultdict(float)
    for begin, end, amount in spans:
        if end > begin and amount:
            changes[begin] += amount
            changes[end] -= amount
    steps: Steps = []
    level = shown = 0.0
    for moment in sorted(changes):
        level += changes[moment]
        if (rounded := abs(round(level, 3))) != shown:
            steps.append((moment, shown := rounded))
    return steps


def spans_of(steps: Steps) -> Iterator[tuple[float, float, float]]:
    return ((begin, end, level) for (begin, level), (end, _) in pairwise(steps))


def area(steps: Steps) -> float:
    return sum((end - begin) * level for begin, end, level in spans_of(steps))


def smoothed(steps: Steps, least_s: float) -> Steps:
    """Replace steps shorter than `least_s` by their mean, or drop them if that is short too."""
    kept: Steps = []
    seconds = amount = 0.0  # of the short ones just passed
    for begin, end, level in spans_of(steps):
        seconds, amount = seconds + end - begin, amount + (end - begin) * level
        if seconds >= least_s:
            is_long = end - begin >= least_s
            kept.append((begin, level) if is_long else (end - seconds, round(amount / seconds, 3)))
            seconds = amount = 0.0
    return kept + steps[-1:]


def together(*series: Steps) -> Iterator[tuple[float, list[float]]]:
    """Each time at which any of them changes, and all their values from then on."""
    changes: defaultdict[float, list[tuple[int, float]]] = defaultdict(list)
    for column, steps in enumerate(series):
        for moment, level in steps:
            changes[moment].append((column, level))
    levels = [0.0] * len(series)
    for moment in sorted(changes):
        for column, level in changes[moment]:
            levels[column] = level
        yield moment, list(levels)


def packed(spans: Sequence[tuple[float, float, int]], room: int = 0) -> list[Ranges]:
    """Lanes for each (begin, end, width), such that no two share one at once.

    A span's lanes are adjacent if there is such a gap among the first `room`; else the lowest.
    """
    lanes: list[Ranges] = [[] for _ in spans]
    taken = 0  # a bit for each lane
    leaving: list[tuple[float, int]] = []
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        begin, end, width = spans[index]
        while leaving and leaving[0][0] <= begin:
            taken ^= heappop(leaving)[1]
        lanes[index] = _choose(taken, width, room)
        bits = sum(((1 << count) - 1) << first for first, count in lanes[index])
        taken |= bits
        heappush(leaving, (end, bits))
    return lanes


def _choose(taken: int, width: int, room: int) -> Ranges:
    pieces: Ranges = []
    lacking = width
    for first, count in _gaps(taken, width):
        if count >= width and first + width <= room:
            return [(first, width)]
        if lacking:
            pieces.append((first, min(count, lacking)))
            lacking -= pieces[-1][1]
    return pieces


def _gaps(taken: int, last_width: int) -> Iterator[tuple[int, int]]:
    position = 0
    while taken:
        if free := (taken & -taken).bit_length() - 1:
            yield position, free
        taken >>= free
        used = (taken ^ (taken + 1)).bit_length() - 1
        taken, position = taken >> used, position + free + used
    yield position, last_width

"""The indexes of an array's elements, and its throttle, as in `0-999:2%50` or `1,5,10-20`."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise

MAX_ELEMENTS = 1_000_000
MAX_INDEX = 2**31 - 1
MAX_PARTS = 50_000  # in the text, and indexes in parts that lie among each other

_PART = re.compile(r"(\d{1,12})(?:-(\d{1,12})(?::(\d{1,12}))?)?", re.ASCII)
_FORM = "write indexes like 0-99, 0-99:2 or 1,5,10-20, and then %N to run at most N at once"


@dataclass(frozen=True)
class Indexes:
    """In rising order. An element's *position* is its place in that order, counted from 0."""

    runs: tuple[range, ...]
    throttle: int = 0  # none

    def __len__(self) -> int:
        return self._firsts[-1]

    def __str__(self) -> str:
        return self.text + (f"%{self.throttle}" if self.throttle else "")

    @cached_property
    def text(self) -> str:
        return ",".join(map(_spelt, self.runs))

    def at(self, position: int) -> int:
        run = bisect_right(self._firsts, position) - 1
        return self.runs[run][position - self._firsts[run]]

    def position_of(self, index: int) -> int | None:
        run = bisect_right(self.runs, index, key=lambda it: it.start) - 1
        if run < 0 or index not in self.runs[run]:
            return None
        return self._firsts[run] + self.runs[run].index(index)

    @cached_property
    def _firsts(self) -> list[int]:
        return list(accumulate(map(len, self.runs), initial=0))


@lru_cache(maxsize=16)
def parse_indexes(text: str) -> Indexes:
    """Commas or white space separate the parts. Raises ValueError, naming the bad one."""
    listed, percent, throttle = text.strip().partition("%")
    parts = listed.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not parts:
        raise ValueError(f"there are no indexes in {text[:40]!r}; {_FORM}")
    if len(parts) > MAX_PARTS:
        raise ValueError(f"there may be {MAX_PARTS} parts at most; write ranges, such as 0-99")
    runs = sorted(map(_run, parts), key=lambda it: it.start)
    if (count := sum(map(len, runs))) > MAX_ELEMENTS:
        raise ValueError(f"that is {count} elements, and an array may have {MAX_ELEMENTS}")
    if mixed := next(((a, b) for a, b in pairwise(runs) if b.start <= a[-1]), None):
        if count > MAX_PARTS:
            raise ValueError(f"{_spelt(mixed[1])} overlaps {_spelt(mixed[0])}")
        runs = _sorted_out(chain(*runs))
    return Indexes(_joined(runs), parse_throttle(throttle) if percent else 0)


def parse_throttle(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text.strip(), re.ASCII) or not int(text):
        raise ValueError(f"the throttle {'%' + text[:40]!r} is not a number above 0, as in %50")
    return int(text)


def _run(part: str) -> range:
    if not (match := _PART.fullmatch(part)):
        raise ValueError(f"{part[:40]!r} is not an index or a range; {_FORM}")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise ValueError(f"the range {part} is empty; put the smaller index first")
    if not step:
        raise ValueError(f"the step in {part} must be above 0")
    if last > MAX_INDEX:
        raise ValueError(f"the index {last} is above the highest, which is {MAX_INDEX}")
    return range(first, last + 1, step)


def _sorted_out(indexes: Iterable[int]) -> list[range]:
    ordered = sorted(indexes)
    for before, index in pairwise(ordered):
        if before == index:
            raise ValueError(f"the index {index} is given twice")
    return [range(it, it + 1) for it in ordered]


def _joined(runs: list[range]) -> tuple[range, ...]:
    joined = runs[:1]
    for run in runs[1:]:
        if run.step == joined[-1].step == 1 and run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return tuple(joined)


def _spelt(run: range) -> str:
    if len(run) == 1:
        return str(run.start)
    return f"{run.start}-{run[-1]}" + (f":{run.step}" if run.step > 1 else "")

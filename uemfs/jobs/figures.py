"""A running job's figures: what its nodes measure, and what its program says of itself.

They are kept in memory, so that a report costs no write however often it comes.
"""

import errno
import math
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from uemfs.model import tags
from uemfs.model.job import JobState
from uemfs.model.live import FIGURE_PREFIX, JOB_KEYS, MemberReading, summed
from uemfs.model.units import format_number

MAX_FIGURES = 32
MAX_FIGURE_CHARS = 100
MAX_FIGURE_KEY_CHARS = 48

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_FRACTION = re.compile(rf"{_NUMBER}(?:(%)|/{_NUMBER})?", re.ASCII | re.IGNORECASE)
_FARTHEST_S = 100 * 365 * 86400


class _Mark(NamedTuple):
    at: float  # Unix time
    fraction: float


class LiveFigures:
    """Of one attempt."""

    __slots__ = ("_figures", "_first", "_last", "_readings")

    def __init__(self) -> None:
        self._readings: dict[int, MemberReading] = {}  # by rank
        self._figures: dict[str, str] = {}
        self._first: _Mark | None = None  # since the progress last went backwards
        self._last: _Mark | None = None

    def on_readings(self, readings: Mapping[int, MemberReading], ranks: range) -> None:
        """From a node, which speaks only for its own `ranks`."""
        self._readings |= {rank: it for rank, it in readings.items() if rank in ranks}

    def set_progress(self, text: str) -> None:
        mark = _Mark(time.time(), _fraction(text))
        if not self._last or mark.fraction < self._last.fraction:
            self._first = mark
        self._last = mark

    def set_figures(self, words: list[str]) -> None:
        """Raises ValueError for a bad word, and then changes nothing."""
        figures = self._figures | dict(map(_figure, words))
        figures = {key: value for key, value in figures.items() if value}
        if len(figures) > MAX_FIGURES:
            fault = f"a job may have {MAX_FIGURES} figures; `figure NAME=` removes one"
            raise OSError(errno.E2BIG, fault)
        self._figures = figures

    def reported(self) -> dict[str, str]:
        """All that the program has said."""
        progress = {"progress": _rounded_down(self._last.fraction)} if self._last else {}
        return progress | self._figures

    def info(self, state: JobState, rank: int | None, counts: Mapping[str, int]) -> dict[str, str]:
        """Of a job that runs. `counts` are those of its task list, if it has one."""
        assert state.attempt and state.attempt.started_at
        info, attempt = dict.fromkeys(JOB_KEYS, ""), state.attempt
        ranks = self._readings.keys() if rank is None else self._readings.keys() & {rank}
        info |= summed(self._readings[it] for it in ranks if it not in attempt.outcomes)
        now, last = time.time(), self._latest(counts)
        if last:
            info["progress"] = _rounded_down(last.fraction)
        start = _Mark(state.attempt.started_at, 0)
        end = min(self._projected_end(start, last), start.at + (attempt.placed.time_s or math.inf))
        if end < now + _FARTHEST_S:
            info["estimated_end"] = format_number(max(end, now))
        return info | state.tags | self.reported()

    def projected_end(self, state: JobState, counts: Mapping[str, int]) -> float:
        """Of a job that runs, by its progress alone; infinite if it has made none."""
        assert state.attempt and state.attempt.started_at
        return self._projected_end(_Mark(state.attempt.started_at, 0), self._latest(counts))

    def _latest(self, counts: Mapping[str, int]) -> _Mark | None:
        if self._last or not counts.get("tasks"):
            return self._last
        return _Mark(time.time(), (counts["tasks_done"] + counts["tasks_failed"]) / counts["tasks"])

    def _projected_end(self, start: _Mark, last: _Mark | None) -> float:
        """At the pace since the first report, which leaves out the time taken to get going."""
        if not last or not last.fraction:
            return math.inf
        since = self._first if self._first and self._first.fraction < last.fraction else start
        pace_s = (last.at - since.at) / (last.fraction - since.fraction)
        return last.at + (1 - last.fraction) * pace_s


def _fraction(text: str) -> float:
    if match := _FRACTION.fullmatch(text):
        part, whole = float(match[1]), 100 if match[2] else float(match[3] or 1)
        if part <= whole and 0 < whole < math.inf:
            return part / whole
    raise ValueError(f"{text[:40]!r} is not from 0 to 1; write it like 0.25, 25% or 50/200")


def _figure(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if not equals:
        raise ValueError(f"{word[:40]!r} is not NAME=VALUE, as in `figure steps_per_s=41.5`")
    if len(key) > MAX_FIGURE_KEY_CHARS or len(value) > MAX_FIGURE_CHARS:
        limits = f"{MAX_FIGURE_KEY_CHARS} characters, and its value {MAX_FIGURE_CHARS}"
        raise ValueError(f"a figure's name may have {limits}")
    return FIGURE_PREFIX + tags.checked_key(key), value


def _rounded_down(fraction: float) -> str:
    """So that only a job that is complete shows 1."""
    return format_number(math.floor(round(fraction * 1000, 6)) / 1000)

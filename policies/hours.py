"""Hours of the week, such as `mon-fri 18:00-08:00, sat-sun`."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from math import inf
from typing import Self

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_DAY_MIN = 24 * 60
_WEEK_MIN = 7 * _DAY_MIN
_DAY = f"({'|'.join(_DAYS)})"
_TIME = r"((?:[01]?\d|2[0-3]):[0-5]\d|24:00)"
_SPAN = re.compile(rf"(?:{_DAY}(?: ?- ?{_DAY})?)? ?(?:{_TIME} ?- ?{_TIME})?", re.ASCII)


@dataclass(frozen=True)
class Hours:
    """Read on the wall clock of a time zone; None is this machine's."""

    text: str
    _minutes: bytes  # 1 for each minute of the week that is included

    @classmethod
    def parse(cls, text: str) -> Self:
        minutes = bytearray(_WEEK_MIN)
        for part in text.lower().split(","):
            match = _SPAN.fullmatch(" ".join(part.split()))
            if not match or not match[0]:
                raise ValueError(
                    f"{part.strip()!r} is not a span of the week; "
                    "write it like 'mon-fri 18:00-08:00, sat-sun'"
                )
            first = _DAYS.index(match[1] or "mon")
            last = _DAYS.index(match[2] or match[1] or "sun")
            opens, closes = _minute(match[3] or "0:00"), _minute(match[4] or "24:00")
            length = (closes - opens) % _DAY_MIN or _DAY_MIN
            for day in range(first, first + (last - first) % 7 + 1):
                for minute in range(opens, opens + length):
                    minutes[(day * _DAY_MIN + minute) % _WEEK_MIN] = 1
        return cls(text, bytes(minutes))

    @property
    def always(self) -> bool:
        return 0 not in self._minutes

    def include(self, now: float, zone: tzinfo | None) -> bool:
        return bool(self._minutes[_minute_of_week(datetime.fromtimestamp(now, zone))])

    def next_change(self, now: float, zone: tzinfo | None) -> float:
        """When the wall clock next reaches the start or the end of a span."""
        clock = datetime.fromtimestamp(now, zone).replace(second=0, microsecond=0)
        minute = _minute_of_week(clock)
        change = (self._minutes * 2).find(1 - self._minutes[minute], minute)
        if change < 0:
            return inf
        then = clock + timedelta(minutes=change - minute)
        # When clocks go back, a time comes twice.
        return min(t for fold in (0, 1) if (t := then.replace(fold=fold).timestamp()) > now)


def _minute(time: str) -> int:
    hours, minutes = time.split(":")
    return int(hours) * 60 + int(minutes)


def _minute_of_week(clock: datetime) -> int:
    return clock.weekday() * _DAY_MIN + clock.hour * 60 + clock.minute

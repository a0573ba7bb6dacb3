"""The values of `begin=` and `deadline=`."""

import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta
from datetime import time as time_of_day

from uemfs.model.units import format_number, parse_duration

LATEST = 1e10  # in the year 2286

_UNIX = re.compile(r"\d{9,10}(?:\.\d{1,9})?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ].+)?", re.ASCII)
_HOUR = re.compile(r"\d\d?:\d\d.*", re.ASCII)


def checked(text: str) -> str:
    moment(text, time.time())
    return text


def moment(text: str, since: float) -> float:
    """Unix time. A delay and a time of day count from `since`. Raises ValueError."""
    upper, found = text.strip().upper(), None
    if delay := re.fullmatch(r"(?:now)?\+(.+)", text.strip(), re.IGNORECASE):
        found = since + parse_duration(delay[1], most_months=12)
    elif upper == "NOW":
        found = since
    elif _UNIX.fullmatch(upper):
        found = float(upper)
    with suppress(ValueError, OverflowError):
        if _DATE.fullmatch(upper):
            found = datetime.fromisoformat(upper).timestamp()
        elif _HOUR.fullmatch(upper):
            found = _next(time_of_day.fromisoformat("0" * (upper[1] == ":") + upper), since)
    if found is None or not 0 <= found < LATEST:
        examples = "+1h, 18:00, 2030-01-31T18:00 or 2030-01-31T18:00+01:00"
        raise ValueError(f"{text!r} is not a time; write it like {examples}")
    return found


def pinned(term: str) -> str:
    """The term as it is; but such a time no longer depends on when its job was submitted."""
    key, _, value = term.partition("=")
    is_time = key.lower() in ("begin", "deadline") and ".." not in value
    return f"{key.lower()}={format_number(moment(value, time.time()))}" if is_time else term


def _next(hour: time_of_day, since: float) -> float:
    today: date = datetime.fromtimestamp(since, hour.tzinfo).date()
    days = (datetime.combine(today + timedelta(it), hour).timestamp() for it in (0, 1))
    return next(it for it in days if it >= since)

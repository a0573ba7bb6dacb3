"""What the term `deadline=` makes of a job's other terms."""

import errno
import time

from uemfs.model.begin import moment
from uemfs.model.query import Query, Terms
from uemfs.model.term_table import DEPENDENCIES
from uemfs.model.units import format_number

# No start can be planned for a job with one of these.
_UNPLANNED = {
    **dict.fromkeys(DEPENDENCIES, "waits for other jobs; use begin="),
    **dict.fromkeys(("in", "beside"), "runs within another job; give that one the deadline"),
    "spot": "may be preempted; drop spot",
}


def check(query: Query) -> None:
    """Raises EINVAL if no deadline could be promised to such a job."""
    faults = [fault for key, fault in _UNPLANNED.items() if key in query.requests]
    if query.mem_like is not None:
        faults.append("has mem=auto; give it a size")
    if faults:
        raise OSError(errno.EINVAL, f"deadline= cannot be promised to a job that {faults[0]}")


def window(query: Query, submitted_at: float) -> tuple[float, float]:
    """Its begin and its deadline, as Unix times. A time of day is the next after the begin."""
    begins = moment(query.requests.get("begin", "now"), submitted_at)
    text = query.requests["deadline"]
    is_delay = text.strip().lower().startswith(("+", "now"))
    return begins, moment(text, submitted_at if is_delay else max(begins, submitted_at))


def needs(query: Query, submitted_at: float) -> Terms:
    """What the queue is asked for. With `begin=` and no `time=`, that is all the time between."""
    if query.time_s or not (query.has_deadline and "begin" in query.requests):
        return query.needs
    begins, ends = window(query, submitted_at)
    return *query.needs, f"time={format_number(max(ends - max(begins, submitted_at), 1))}s"


def clock_text(at: float) -> str:
    """As `deadline=` takes it."""
    return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(at))

"""One job in a trace: its line and what its nodes measured, on the clock of its home."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from uemfs.model import trace
from uemfs.policies.logs.history_file import is_inside_another
from uemfs.policies.simulation.metrics import SLOWDOWN_BOUND_S
from uemfs.trace.intervals import Ranges, Steps, smoothed, summed
from uemfs.trace.lines import UNFINISHED

SHORTEST_STEP_S = 0.02

FindActivities = Callable[[str, str], list[trace.Activity]]  # by ticket, if one is known, and node

_TIMED = {"started", "allocated", "added", "removed", "retried", "stopped", "continued", "ended"}
_Part = TypeVar("_Part", trace.Use, trace.Stretch)


class Phase(NamedTuple):
    begin: float
    end: float
    state: str  # waiting, running, stopped, or allocated: it has resources but no command


class CpuSet(NamedTuple):
    begin: float
    end: float
    cpus: frozenset[int]


@dataclass(slots=True, eq=False)
class NodeAttempt:
    """One attempt, on one node."""

    job: "TracedJob"
    node: str
    begin: float
    end: float
    lanes: Ranges = field(default_factory=list)  # one for each CPU reserved, to draw it in
    cpu_sets: list[CpuSet] = field(default_factory=list)
    use: list[trace.Use] = field(default_factory=list)
    threads: list[trace.ThreadActivity] = field(default_factory=list)


class TracedJob:
    __slots__ = "attempts", "ended", "line", "number", "phases"

    def __init__(self, line: trace.JobLine, number: int, seen: FindActivities) -> None:
        self.line, self.number = line, number
        # A clock that was set back cannot make it end before it began.
        self.ended = max(line.ended, line.started or 0, line.submitted)
        self.attempts: list[NodeAttempt] = []
        changes = [(line.submitted, "waiting")]
        tickets, began = iter(line.tickets), None
        held: list[tuple[str, str, float]] = []  # each node, its ticket, and since when
        for event in _events(line, self.ended):
            if event.event == "placed":
                ticket = next(tickets, "")
                held = [(node, ticket, line.submitted) for node in event.nodes]
            elif event.event == "added":
                held += ((node, event.ticket, event.time) for node in event.nodes)
            elif event.event in ("started", "allocated"):
                began = event.time
            elif event.event in ("removed", "retried", "ended"):
                is_all = event.event != "removed"
                gone = [it for it in held if is_all or it[0] in event.nodes]
                held = [] if is_all else [it for it in held if it not in gone]
                if began is not None:
                    self.attempts += (
                        _attempt(self, node, max(began, since), event.time, seen(ticket, node))
                        for node, ticket, since in gone
                    )
                began = None if is_all else began
            state = "waiting" if began is None else event.state
            if state != changes[-1][1] and state in ("waiting", "running", "stopped", "allocated"):
                changes.append((event.time, state))
        spans = pairwise([*changes, (self.ended, "")])
        self.phases = [
            Phase(begin, end, state) for (begin, state), (end, _) in spans if end > begin
        ]

    @property
    def label(self) -> str:
        return f"{self.line.id} {self.line.name}".strip()

    @property
    def is_inside_another(self) -> bool:
        return is_inside_another(self.line.terms)

    @property
    def times(self) -> "JobTimes | None":
        """Of a job that has started and ended. Earlier attempts count as waiting."""
        line = self.line
        if line.started is None or line.state in UNFINISHED:
            return None
        started = max(line.started, line.submitted)
        wait, run = started - line.submitted, self.ended - started
        slowdown, bounded = ((wait + run) / max(run, least) for least in (1e-3, SLOWDOWN_BOUND_S))
        return JobTimes(wait, run, wait + run, max(slowdown, 1), max(bounded, 1))


class JobTimes(NamedTuple):
    wait: float
    run: float
    response: float
    slowdown: float
    bounded_slowdown: float


def use_of(parts: Iterable[trace.Use]) -> Steps:
    """CPUs in use. One round of samples is timed from several starts, so tiny steps are false."""
    steps = summed((it.begin, it.end, it.used_s / (it.end - it.begin)) for it in parts)
    return smoothed(steps, SHORTEST_STEP_S)


def _events(line: trace.JobLine, end: float) -> Iterator[trace.EventLine]:
    """In order, and timed exactly as in `history`. A line without events gets those it implies."""
    events = [it for it in line.events if it.event != "ended"]
    if not events and line.started is not None:
        events = [
            trace.EventLine(line.started, it, "running", line.nodes) for it in ("placed", "started")
        ]
    names = [it.event for it in events]
    last = {name: index for index, name in enumerate(names)}
    if line.started is not None and "started" in last:
        events[last["started"]] = replace(events[last["started"]], time=line.started)
    elif line.nodes and "placed" in last and "started" not in last:
        placed = events[last["placed"]]
        events.insert(last["placed"] + 1, trace.EventLine(placed.time, "allocated", "allocated"))
    moment = line.submitted
    for event in (*events, trace.EventLine(end, "ended", line.state)):
        if event.event in _TIMED:
            moment = min(max(event.time, moment), end)
        yield event if event.time == moment else replace(event, time=moment)


def _attempt(
    job: TracedJob, node: str, begin: float, end: float, seen: list[trace.Activity]
) -> NodeAttempt:
    attempt = NodeAttempt(job, node, begin, end)
    origin = next((it.origin for it in seen if not it.adopted), begin)
    zeros = [begin + max(it.origin - origin, 0) for it in seen]
    for line, zero in zip(seen, zeros, strict=True):
        if line.freed is not None:
            attempt.end = min(attempt.end, zero + line.freed)
    pinned: dict[int, tuple[int, ...]] = {}
    changes: dict[float, frozenset[int]] = {}
    threads: dict[tuple[int, str], trace.ThreadActivity] = {}
    for line, zero in zip(seen, zeros, strict=True):
        for it in sorted(line.pinnings, key=lambda it: it.at):
            pinned[it.rank] = it.cpus
            changes[min(zero + it.at, attempt.end)] = frozenset().union(*pinned.values())
        attempt.use += _shifted(line.use, zero, attempt.end)
        for part in line.threads:
            thread = threads.setdefault((part.tid, part.name), replace(part, stretches=[]))
            thread.stretches += _shifted(part.stretches, zero, attempt.end)
    moments = pairwise([*sorted(changes), attempt.end])
    attempt.cpu_sets = [CpuSet(since, until, changes[since]) for since, until in moments]
    attempt.threads = list(threads.values())
    return attempt


def _shifted(parts: list[_Part], zero: float, end: float) -> Iterator[_Part]:
    for part in parts:
        if (begin := zero + part.begin) < (until := min(zero + part.end, end)):
            yield replace(part, begin=begin, end=until)

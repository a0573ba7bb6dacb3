"""A run as groups of rows on a time axis: by job, by node and by CPU. Exports share these."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from uemfs.model import trace
from uemfs.trace.intervals import Steps, packed, summed
from uemfs.trace.jobs import NodeAttempt, TracedJob, use_of
from uemfs.trace.run import TracedNode, TracedRun

IN_USE, HELD, THREADS, MEMORY = "CPUs in use", "CPUs held", "threads", "resident bytes"
WAITING = "jobs waiting"
ASLEEP_BELOW, BUSY_FROM = 0.05, 0.8  # shares of the time


class Span(NamedTuple):
    begin: float
    end: float
    state: str  # a job's phase; what a thread did; or `held`
    job: TracedJob
    stretch: trace.Stretch | None = None


@dataclass
class Row:
    label: str
    spans: list[Span]  # no two at once
    cpu: int | None = None


@dataclass
class Group:
    label: str
    node: str | None
    rows: list[Row]
    counters: dict[str, Steps] = field(default_factory=dict)
    events: list[trace.EventLine] = field(default_factory=list)


def by_job(run: TracedRun) -> Iterator[Group]:
    """Each job's own row, and then one for each thread that was sampled."""
    for job in run.jobs:
        rows = [Row(job.label, [Span(*phase, job) for phase in job.phases])]
        rows += (_thread_row(attempt, it) for attempt in job.attempts for it in attempt.threads)
        node = job.attempts[-1].node if job.attempts else None
        yield Group(f"job {job.label}", node, rows, _counters(job), job.line.events)


def by_node(run: TracedRun) -> Iterator[Group]:
    """As many rows for each node as it had jobs at once."""
    counters = {WAITING: run.count("waiting"), HELD: run.total("reserved")}
    yield Group("cluster", None, [Row("cluster", [])], counters)
    for node in run.nodes:
        spans = [Span(it.begin, it.end, "held", it.job) for it in node.attempts]
        lanes = _into_rows(spans) or [[]]
        rows = [Row(f"{node.name} job {number}", it) for number, it in enumerate(lanes, 1)]
        counters = {HELD: node.reserved, IN_USE: node.in_use}
        yield Group(f"node {node.name}", node.name, rows, counters)


def by_cpu(run: TracedRun) -> Iterator[Group]:
    """A row for each CPU that a job had, and more where jobs shared it."""
    for node in run.nodes:
        rows = [
            Row(f"{node.name} cpu {cpu}" + (f" ({number})" if number > 1 else ""), spans, cpu)
            for cpu, all_spans in sorted(_cpu_spans(run, node).items())
            for number, spans in enumerate(_into_rows(all_spans), 1)
        ]
        if rows:
            yield Group(f"CPUs of {node.name}", node.name, rows)


VIEWS: dict[str, Callable[[TracedRun], Iterator[Group]]] = {
    "node": by_node,
    "cpu": by_cpu,
    "job": by_job,
}


def _counters(job: TracedJob) -> dict[str, Steps]:
    if not (use := [it for attempt in job.attempts for it in attempt.use]):
        return {}
    cpu_sets = (it for attempt in job.attempts for it in attempt.cpu_sets)
    return {
        IN_USE: use_of(use),
        HELD: summed((it.begin, it.end, len(it.cpus)) for it in cpu_sets),
        THREADS: summed((it.begin, it.end, it.threads) for it in use),
        MEMORY: summed((it.begin, it.end, it.mem) for it in use),
    }


def _cpu_spans(run: TracedRun, node: TracedNode) -> dict[int, list[Span]]:
    spans: defaultdict[int, list[Span]] = defaultdict(list)
    for attempt in node.attempts:
        if not run.is_measured:
            span = Span(attempt.begin, attempt.end, "held", attempt.job)
            for cpu in (it for first, count in attempt.lanes for it in range(first, first + count)):
                spans[cpu].append(span)
        kept: frozenset[int] = frozenset()
        for begin, end, cpus in attempt.cpu_sets:
            for cpu in cpus:
                since = spans[cpu].pop().begin if cpu in kept else begin
                spans[cpu].append(Span(since, end, "held", attempt.job))
            kept = cpus
    return spans


def _into_rows(spans: list[Span]) -> list[list[Span]]:
    """Rows in which no two overlap."""
    rows: defaultdict[int, list[Span]] = defaultdict(list)
    spans = sorted((it for it in spans if it.end > it.begin), key=lambda it: it.begin)
    if all(spans[index - 1].end <= spans[index].begin for index in range(1, len(spans))):
        return [spans] if spans else []
    for span, [(row, _)] in zip(spans, packed([(*it[:2], 1) for it in spans]), strict=True):
        rows[row].append(span)
    return [rows[row] for row in sorted(rows)]


def _thread_row(attempt: NodeAttempt, thread: trace.ThreadActivity) -> Row:
    spans: list[Span] = []
    for it in thread.stretches:
        if not spans or it.end > spans[-1].end:
            begin = max(it.begin, spans[-1].end) if spans else it.begin
            spans.append(Span(begin, it.end, _thread_state(it), attempt.job, it))
    ids = thread.pid if thread.pid == thread.tid else f"{thread.pid}/{thread.tid}"
    label = f"{attempt.job.line.id} rank {thread.rank} on {attempt.node}: {thread.name} {ids}"
    return Row(label, spans)


def _thread_state(stretch: trace.Stretch) -> str:
    seconds = stretch.end - stretch.begin
    if stretch.used_s + stretch.waited_s < ASLEEP_BELOW * seconds:
        return "asleep"
    if stretch.waited_s > stretch.used_s:
        return "short of a CPU"
    return "busy" if stretch.used_s >= BUSY_FROM * seconds else "partly busy"

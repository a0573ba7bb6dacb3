"""A whole run: its jobs in order of submission, and its nodes over time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

from uemfs.model import trace
from uemfs.trace.intervals import Steps, packed, spans_of, summed, together
from uemfs.trace.jobs import NodeAttempt, TracedJob, use_of
from uemfs.trace.lines import UNFINISHED, Lines


@dataclass
class TracedNode:
    name: str
    attempts: list[NodeAttempt]
    size: int  # the most CPUs that it offered
    offered: Steps
    asked: Steps  # CPUs, by the jobs on it; more than it offers where they were coallocated

    @cached_property
    def lanes(self) -> int:
        return max([self.size, *(sum(it.lanes[-1]) for it in self.attempts)])

    @cached_property
    def reserved(self) -> Steps:
        return summed((begin, end, min(it, self.size)) for begin, end, it in spans_of(self.asked))

    @cached_property
    def in_use(self) -> Steps:
        return use_of(it for attempt in self.attempts for it in attempt.use)


class TracedRun:
    def __init__(self, lines: Lines) -> None:
        """There must be a job."""
        self.title, self._lines = lines.title, lines
        self._activities: defaultdict[tuple[str, str], list[trace.Activity]] = defaultdict(list)
        self._latest_tickets: dict[str, str] = {}
        for it in lines.activities.values():
            self._activities[it.ticket, it.node].append(it)
            self._latest_tickets[it.job] = it.ticket
        in_order = enumerate(sorted(lines.jobs.values(), key=lambda line: line.submitted), 1)
        self.jobs = [
            TracedJob(line, number, partial(self._find_activities, line))
            for number, line in in_order
        ]
        self.begin, self.end = self.jobs[0].line.submitted, max(job.ended for job in self.jobs)
        self.is_measured = any(attempt.cpu_sets for job in self.jobs for attempt in job.attempts)
        self.nodes = list(self._nodes())

    def total(self, figure: str) -> Steps:
        """The sum over the nodes of `offered`, `reserved` or `in_use`."""
        return summed(span for node in self.nodes for span in spans_of(getattr(node, figure)))

    def count(self, *states: str) -> Steps:
        phases = (it for job in self.jobs for it in job.phases if it.state in states)
        return summed((it.begin, it.end, 1) for it in phases)

    def notes(self) -> Iterator[str]:
        """What a reader might otherwise take for measured, or miss."""
        if self._lines.simulation:
            yield f"simulated: {self._lines.simulation.about}"
        ran = [job for job in self.jobs if job.line.started is not None]
        if not self.is_measured and ran:
            yield "no CPU assignments were recorded, so jobs are drawn on CPUs that were free"
        elif count := sum(not any(attempt.cpu_sets for attempt in job.attempts) for job in ran):
            yield f"jobs missing from the view by CPU, with no record from their nodes: {count:,}"
        if count := sum(job.line.state in UNFINISHED for job in self.jobs):
            yield f"jobs that had not ended, which count in no mean: {count:,}"
        if unsized := {it.name for it in self.nodes} - {it.node for it in self._lines.nodes}:
            yield f"nodes of unknown size, for which the most in use stands in: {len(unsized):,}"
        if self._lines.damaged:
            yield f"damaged lines, which were left out: {self._lines.damaged:,}"

    def _find_activities(self, line: trace.JobLine, ticket: str, node: str) -> list[trace.Activity]:
        if line.state in UNFINISHED:
            ticket = self._latest_tickets.get(line.id, "")
        return self._activities.get((ticket, node), [])

    def _nodes(self) -> Iterator[TracedNode]:
        attempts: defaultdict[str, list[NodeAttempt]] = defaultdict(list)
        for attempt in (it for job in self.jobs for it in job.attempts):
            attempts[attempt.node].append(attempt)
        sizes: defaultdict[str, Steps] = defaultdict(list)
        for line in sorted(self._lines.nodes, key=lambda line: line.time):
            sizes[line.node].append((line.time, line.cpus))
        for name in sorted(attempts.keys() | sizes.keys(), key=_natural_order):
            node = self._node(name, attempts[name], sizes[name])
            if node.attempts or node.offered:
                yield node

    def _node(self, name: str, attempts: list[NodeAttempt], sizes: Steps) -> TracedNode:
        outer = [it for it in attempts if not it.job.is_inside_another]
        asked = summed((it.begin, it.end, it.job.line.cpus) for it in outer)
        recorded = [
            (max(begin, self.begin), min(end, self.end), cpus)
            for (begin, cpus), (end, _) in pairwise([*sizes, (self.end, 0)])
        ]
        levels = [cpus for begin, end, cpus in recorded if cpus and begin < end]
        size = int(max(levels or [it for _, it in sizes + asked] or [1]))
        if not sizes or (attempts and attempts[0].begin < sizes[0][0]):  # older than the trace
            recorded.append((self.begin, min(sizes[0][0], self.end) if sizes else self.end, size))
        # A node is down while its daemon restarts, and its jobs run on.
        changes = pairwise(together(summed(recorded), asked))
        offered = summed(
            (begin, end, cpus or (size if used else 0))
            for (begin, (cpus, used)), (end, _) in changes
        )
        spans = [(it.begin, it.end, max(it.job.line.cpus, 1)) for it in attempts]
        for attempt, lanes in zip(attempts, packed(spans, size), strict=True):
            attempt.lanes = lanes
        return TracedNode(name, attempts, size, offered, asked)


def _natural_order(name: str) -> list[str]:
    """So that n9 comes before n10."""
    return [part.zfill(20) for part in re.split(r"([0-9]+)", name)]

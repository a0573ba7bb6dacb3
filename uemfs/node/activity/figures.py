"""Turns samples into the live figures of jobs, and into the node's measured load."""

import time

from uemfs.model.live import MemberReading
from uemfs.model.units import format_number
from uemfs.node.activity.gauge import Sample
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.peer.concurrency import notify
from uemfs.peer.own_record import OwnRecord

# A smaller change waits for the next regular report to the job's home.
STEP_CPUS = 0.1
STEP_MEM = 0.05  # of what it was
NODE_INTERVAL_S = 10.0  # and up to this long to show in the node's sum, which goes to registries


class Figures:
    def __init__(self, own_record: OwnRecord, grants: Grants) -> None:
        self._own_record, self._grants = own_record, grants
        self._reported: dict[tuple[Grant, int], MemberReading] = {}
        self._shown_at = 0.0
        own_record.show({"cpus_used": "0"})
        grants.on_freed.append(self._count_to_outer)

    def sampled(self, samples: list[Sample]) -> None:
        before = self._reported
        self._reported = {(it, rank): before[it, rank] for it, rank in before if it.runs(rank)}
        has_changed = len(self._reported) < len(before)
        for it in samples:
            grant, reported = it.grant, before.get((it.grant, it.rank))
            process = grant.processes[it.rank]
            process.mem_sampled = max(process.mem_sampled, it.mem)
            used = round(it.used_s / it.span_s, 2)
            share = len(grant.pinned.get(it.rank) or grant.record.cpus)
            reading = grant.readings[it.rank] = MemberReading(used, share, len(it.threads), it.mem)
            if not reported or _differ(reported, reading):
                self._reported[grant, it.rank], has_changed = reading, True
                notify(self._grants.on_change, grant)
        if has_changed or time.monotonic() >= self._shown_at + NODE_INTERVAL_S:
            self._shown_at = time.monotonic()
            used = sum(grant.readings[rank].cpus_used for grant, rank in self._reported)
            self._own_record.show({"cpus_used": format_number(round(used, 2))})

    def pinned(self, grant: Grant, rank: int) -> None:
        if rank in grant.readings:
            grant.readings[rank] = grant.readings[rank]._replace(share=len(grant.pinned[rank]))
            notify(self._grants.on_change, grant)

    def _count_to_outer(self, grant: Grant) -> None:
        """A job that has ended inside another counts as having peaked beside those still there."""
        resources = self._grants.resources
        if (outer := resources.outer_of(grant)) and outer.processes:
            first, outcomes = next(iter(outer.processes.values())), grant.outcomes.values()
            others = (it for each in resources.inside(outer) for it in each.processes.values())
            peak = sum(it.peak for it in outcomes) + sum(
                it.outcome.peak if it.outcome else it.mem_sampled for it in others
            )
            first.inner_peak = max(first.inner_peak, peak)
            first.inner_cpu_s += sum(it.cpu_seconds + it.inner_cpu_seconds for it in outcomes)
            for it in outcomes:
                fault, is_ours, _ = it.reason.partition(f" of {outer.job}, in which it ran")
                if is_ours:
                    first.inner_fault = fault.rpartition("; ")[2]


def _differ(reported: MemberReading, now: MemberReading) -> bool:
    return (
        (reported.share, reported.threads) != (now.share, now.threads)
        or abs(reported.cpus_used - now.cpus_used) >= STEP_CPUS
        or abs(reported.mem_used - now.mem_used) > STEP_MEM * reported.mem_used
    )

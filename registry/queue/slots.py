"""The earliest time at which a job could run if it went behind all that wait already."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from math import ceil, inf
from operator import attrgetter
from typing import NamedTuple

from uemfs.policies.live_machine import LiveMachine
from uemfs.policies.machine import SOME_DAY
from uemfs.policies.node_view import Demand
from uemfs.policies.settings import PolicySettings
from uemfs.policies.waiting import Job
from uemfs.registry.index import Index

MAX_EFFORT = 10_000  # of planning the jobs ahead one by one; the rest are added up
MAX_SHIFTS = 64  # changes of the queues' hours that are tried


class TimeSlot(NamedTuple):
    start: float  # on the monotonic clock; infinite if none can be promised
    nodes: list[str]


def plan_those_ahead(
    machine: LiveMachine, index: Index, job: Job, demand: Demand, unseen: Mapping[str, int]
) -> float:
    """Take room for the waiting jobs that go first. Returns when those left over will be through.

    `unseen` counts, by kind, the jobs that wait behind those that the machine has.
    """
    table, left, last = index.nodes, Counter[str](), machine.now
    nodes, promised = table.bitmap(demand.nodes), machine.promised.values()
    starts = {hold.job: hold.start for holds in promised for hold in holds}
    rivals = {
        it.kind: it
        for it in machine.waiting.leaders
        if table.bitmap(machine.demand_of(it).nodes) & nodes
    }
    for other in sorted(machine.waiting, key=attrgetter("place")):
        is_ahead = other.submitted <= job.submitted or other.place < job.place
        if not is_ahead or other.kind not in rivals or other.id == job.id:
            continue
        left.setdefault(other.kind, unseen.get(other.kind, 0))
        if machine.effort > MAX_EFFORT:
            left[other.kind] += 1
        # A promise may be only the latest start, and the room before it is still that job's.
        elif machine.earliest(other) < starts.get(other.id, SOME_DAY):
            last = max(last, machine.hold(other))
    rounds = ((rivals[kind], count) for kind, count in left.items() if count)
    more_s = sum(ceil(count / _at_once(machine, index, it)) * it.limit for it, count in rounds)
    return last + more_s if more_s else machine.now


def _at_once(machine: LiveMachine, index: Index, job: Job) -> int:
    """How many such jobs its nodes can run together, if all are like the first."""
    demand = machine.demand_of(job)
    node = index.records[next(iter(demand.nodes))]
    each = min(node.total(key) // it for key, it in node.share(demand.want).items() if it)
    return max(each * (len(demand.nodes) // job.nodes), 1)


def first_slot(
    machine: LiveMachine,
    settings: PolicySettings,
    job: Job,
    demand: Demand,
    kept: Collection[str],
    start: float,
) -> TimeSlot:
    """From `start` on, while its queue is open, and off the nodes that a prime shift has `kept`."""
    to_unix = time.time() - time.monotonic()
    others = demand._replace(nodes=set(demand.nodes).difference(kept)) if kept else demand
    for _ in range(MAX_SHIFTS):
        if start >= SOME_DAY:
            break
        is_prime = settings.kept_nodes(start + to_unix)[0]
        usable = others if is_prime else demand
        changes = settings.next_change(start + to_unix) - to_unix
        if settings.is_open(job.queue, start + to_unix) and len(usable.nodes) >= job.nodes:
            slot = TimeSlot(*machine.find_slot(usable, job.nodes, start))
            if slot.start < min(changes, SOME_DAY):
                return slot
        start = changes + 0.001
    return TimeSlot(inf, [])

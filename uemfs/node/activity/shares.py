"""Dividing the CPUs that malleable members have reserved among them."""

import math
from collections.abc import Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import NamedTuple

TOLERANCE_CPUS = 0.15  # so much beyond a whole number calls for no further CPU
BUSY = 0.8  # a CPU with this load is not worth sharing


class Bid(NamedTuple):
    reserved: tuple[int, ...]  # they overlap with others' once a job has been added
    held: tuple[int, ...]  # by the last division
    demand: float  # the CPUs that it would keep busy

    @property
    def need(self) -> int:
        return max(math.ceil(self.demand - TOLERANCE_CPUS), 1)

    @property
    def idle(self) -> float:
        """Small fractions count as none, or those of many busy members would add up to a CPU."""
        idle = len(self.reserved) - self.demand
        return idle if idle > 1 - BUSY else 0


class CpuShare(NamedTuple):
    cpus: tuple[int, ...]
    gives_way: bool  # some of them are an earlier member's


class Division(NamedTuple):
    shares: list[CpuShare]
    loads: dict[int, float]  # by CPU


def divide(pool: Sequence[int], bids: Sequence[Bid]) -> Division:
    """Each member first gets the CPUs that it is using, up to its grant, in the order given.

    What is left goes to members that need more, and then back to those that reserved it. A member
    for which too few are left shares the least loaded CPUs.
    """
    counts = _counts(len(pool), bids)
    free = dict.fromkeys(pool)
    own: list[list[int]] = [[] for _ in bids]
    for choice in (_kept, lambda bid: bid.reserved, lambda bid: bid.held, lambda bid: free):
        for bid, count, cpus in zip(bids, counts, own, strict=True):
            for cpu in list(islice(filter(free.__contains__, choice(bid)), count - len(cpus))):
                cpus.append(cpu)
                del free[cpu]
    loads = dict.fromkeys(pool, 0.0)
    for bid, cpus in zip(bids, own, strict=True):
        loads |= {cpu: min(bid.demand / len(cpus), 1) for cpu in cpus}
    shares = [_topped_up(bid, cpus, loads) for bid, cpus in zip(bids, own, strict=True)]
    return Division(shares, loads)


def _counts(left: int, bids: Sequence[Bid]) -> list[int]:
    counts = []
    for bid in bids:
        counts.append(min(bid.need, len(bid.reserved), left))
        left -= counts[-1]
    neediest = [(counts[place] - bid.need, place) for place, bid in enumerate(bids)]
    heapify(neediest)
    while left and neediest:
        surplus, place = heappop(neediest)
        if surplus < 0 or counts[place] < len(bids[place].reserved):
            counts[place], left = counts[place] + 1, left - 1
            heappush(neediest, (surplus + 1, place))
    return counts


def _kept(bid: Bid) -> Iterable[int]:
    return sorted({*bid.held} & {*bid.reserved})


def _topped_up(bid: Bid, own: list[int], loads: dict[int, float]) -> CpuShare:
    """It adds to the loads of the CPUs that it shares."""
    shared: list[int] = []
    if (short := min(bid.need, len(bid.reserved)) - len(own)) > 0:
        # Its present CPUs are slightly preferred, so that noise does not move it.
        biased = {cpu: it - TOLERANCE_CPUS * (cpu in bid.held) for cpu, it in loads.items()}
        others = sorted(biased.keys() - own, key=lambda cpu: (biased[cpu], cpu))[:short]
        shared = [cpu for cpu in others if biased[cpu] < BUSY] or ([] if own else others[:1])
    for cpu in shared:
        loads[cpu] += min((bid.demand - len(own)) / len(shared), 1)
    return CpuShare(tuple(sorted(own + shared)), bool(shared))

"""The CPU manager: it lends what malleable members leave idle, and gives it back.

It moves members only among the CPUs that malleable jobs have reserved, so never onto a rigid job's.
"""

import asyncio
import math
import os
from contextlib import suppress
from dataclasses import dataclass

from uemfs.model.resources import Want
from uemfs.model.units import format_number
from uemfs.node.activity.gauge import Sample
from uemfs.node.activity.pinning import Move, Pinner
from uemfs.node.activity.sampler import Pace, Sampler
from uemfs.node.activity.shares import Bid, CpuShare, divide
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.process import Process
from uemfs.node.running.runner import Runner
from uemfs.node.systems.system import System
from uemfs.peer.concurrency import TaskSet, notify
from uemfs.peer.own_record import OwnRecord

PACE = Pace(shortest_s=0.25, longest_s=5.0, youngest_s=0.15, budget=0.005)
WINDOW_S = 2.0  # of the mean demand, which keeps a pause from being taken for idleness
STEP_CPUS = 0.1  # a smaller change is not worth telling every registry above
STEP_MEM_BYTES = 16 << 20  # likewise, or a sixteenth to an eighth if that is more
SETTLE_S = 1.0

_NO_SHARE = CpuShare((), False)

_Key = tuple[Grant, int]  # rank


@dataclass
class _MalleableMember:
    watched_s: float = 0.0
    latest: float = 0.0  # CPUs used or waited for, like the next
    mean: float = 0.0
    mem: int = 0
    share: CpuShare = _NO_SHARE  # in positions among the node's CPUs
    applied: CpuShare | None = None

    def note(self, sample: Sample) -> None:
        self.latest = (sample.used_s + sum(it.waited_s for it in sample.threads)) / sample.span_s
        self.watched_s, self.mem = self.watched_s + sample.span_s, sample.mem
        weight = min(sample.span_s / min(self.watched_s, WINDOW_S), 1)
        self.mean += weight * (self.latest - self.mean)


def may_lend(pinner: Pinner, runner: Runner, system: System, want: Want) -> bool:
    """A launcher does its own pinning, and root needs a privilege to move another's threads."""
    can_move = os.geteuid() or pinner.is_privileged or "cpus" not in runner.unenforced
    return bool(can_move) and not (want.inside or want.spot or system.setup.launcher)


class CpuManager:
    def __init__(
        self, own_record: OwnRecord, grants: Grants, runner: Runner, pinner: Pinner, system: System
    ) -> None:
        self._own_record, self._runner, self._system = own_record, runner, system
        self._pinner = pinner
        self._grants, self._resources = grants, grants.resources
        self._sampler = Sampler(grants, grants.resources.malleable, PACE)
        self._sampler.on_samples.append(self._sampled)
        self._known: dict[_Key, _MalleableMember] = {}
        self._tasks = TaskSet()
        self._watching: asyncio.Task[None] | None = None
        self._pinning: asyncio.Task[None] | None = None
        self._is_stale = False  # the shares have been divided anew since the pinning looked

    def start(self) -> None:
        """Call it once the grants of an earlier daemon have been recovered."""
        self._resources.on_malleable.append(self._reconsider)
        self._grants.on_process.append(self._spawned)
        if self._resources.malleable:
            self._reconsider()

    async def close(self) -> None:
        self._resources.on_malleable.remove(self._reconsider)
        await self._tasks.close()

    async def until_idle(self) -> None:
        """Borrowers must have left the CPUs of a job that has ended before another starts there."""
        if self._pinning and not self._pinning.done():
            await asyncio.wait([self._pinning], timeout=SETTLE_S)

    def _spawned(self, grant: Grant, rank: int, process: Process) -> None:
        if grant.record.malleable and not grant.freed:
            self._reconsider()

    def _sampled(self, samples: list[Sample]) -> None:
        for sample in samples:
            if member := self._known.get((sample.grant, sample.rank)):
                member.note(sample)
        self._divide(STEP_CPUS)

    def _reconsider(self) -> None:
        for grant in self._resources.spread_out():
            with suppress(OSError):  # and then no other grant can be stored either
                self._grants.records.save(grant.record)
        self._divide(0)
        if self._resources.malleable and (not self._watching or self._watching.done()):
            self._watching = self._tasks.start(self._sampler.watch())

    def _divide(self, step_cpus: float) -> None:
        grants = sorted(self._resources.malleable.values(), key=lambda it: it.is_added)
        reserved = {key: cpus for grant in grants for key, cpus in _reserved(grant).items()}
        self._known = {key: self._known.get(key) or _MalleableMember() for key in reserved}
        bids = [self._bid(key, cpus) for key, cpus in reserved.items()]
        shares, loads = divide(sorted({cpu for it in grants for cpu in it.record.cpus}), bids)
        for member, share in zip(self._known.values(), shares, strict=True):
            member.share = share
        self._resources.idlest = sorted(loads, key=loads.__getitem__)
        in_use = sum(len(bid.reserved) - bid.idle for bid in bids)
        self._show(sum(len(it.record.cpus) for it in grants) - in_use, step_cpus)
        self._is_stale = True
        has_moves = any(it.share != it.applied for it in self._known.values())
        if has_moves and (not self._pinning or self._pinning.done()):
            self._pinning = self._tasks.start(self._pin())

    def _bid(self, key: _Key, reserved: tuple[int, ...]) -> Bid:
        """Until its first sample, a member is taken to need all that it reserved."""
        member = self._known[key]
        is_measured = member.watched_s and not self._resources.inside(key[0])
        demand = max(member.latest, member.mean) if is_measured else len(reserved)
        return Bid(reserved, member.share.cpus, demand)

    def _show(self, idle: float, step_cpus: float) -> None:
        record = self._own_record.record
        if not self._resources.malleable:
            return self._own_record.show({"cpus_idle": None, "mem_excess": None})
        excess = sum(map(self._mem_excess, self._resources.grants.values()))
        step = max(1 << excess.bit_length() >> 4, STEP_MEM_BYTES)
        info = {"mem_excess": str(math.ceil(excess / step) * step)}
        if abs(idle - float(record.info.get("cpus_idle", "inf"))) >= step_cpus:
            info["cpus_idle"] = format_number(round(abs(idle), 2))
        self._own_record.show(info)
        return self._resources.on_change()

    def _mem_excess(self, grant: Grant) -> int:
        used = 0
        for rank in grant.processes.keys() - grant.outcomes.keys():
            member, reading = self._known.get((grant, rank)), grant.readings.get(rank)
            used += member.mem if member else reading.mem_used if reading else 0
        return max(used - grant.record.amounts.get("mem", 0), 0)

    async def _pin(self) -> None:
        while self._is_stale:
            self._is_stale = False
            moves = {
                key: (member.share, self._move(*key, member.share))
                for key, member in self._known.items()
                if member.share != member.applied and _has_started(*key)
            }
            if not moves:
                return
            found = await asyncio.to_thread(self._pinner.move, [it for _, it in moves.values()])
            for (grant, rank), (share, move) in moves.items():
                if move.mark in found and (member := self._known.get((grant, rank))):
                    member.applied = share
                    if set(move.cpus) != set(grant.pinned.get(rank, ())):
                        grant.pinned[rank] = move.cpus
                        notify(self._grants.on_pinned, grant, rank)

    def _move(self, grant: Grant, rank: int, share: CpuShare) -> Move:
        record = grant.processes[rank].record
        cpus = tuple(sorted(set(self._system.real_cpus(share.cpus))))
        cpuset = self._runner.cgroups.take_cpuset(record.cgroups)
        return Move(record.mark, cpuset, cpus, share.gives_way if grant.is_added else None)


def _has_started(grant: Grant, rank: int) -> bool:
    """Until then its shepherd may yet pin it, which fails if its cpuset has been moved."""
    channel = grant.processes[rank].channel if grant.runs(rank) else None
    return channel is not None and channel.started


def _reserved(grant: Grant) -> dict[_Key, tuple[int, ...]]:
    """Each member's equal part. A job that has not started bids as one member."""
    cpus, ranks, ended = grant.record.cpus, grant.record.ranks or (-1,), grant.outcomes
    edges = [len(cpus) * place // len(ranks) for place in range(len(ranks) + 1)]
    return {
        (grant, rank): cpus[edges[place] : edges[place + 1]]
        for place, rank in enumerate(ranks)
        if rank not in ended
    }

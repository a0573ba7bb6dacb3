"""Measuring one member, from one sample to the next. Times are on the monotonic clock."""

import os
from contextlib import suppress
from typing import NamedTuple

from uemfs.node.activity import procfs
from uemfs.node.activity.procfs import ProcStat
from uemfs.node.grants.grant import Grant

_RUNNABLE, _ZOMBIE = b"R", b"Z"


class ThreadSample(NamedTuple):
    pid: int
    tid: int
    name: str
    cpu: int  # where it last ran
    used_s: float  # CPU time within the sample's span
    waited_s: float  # ready to run, with no CPU to run on


class Sample(NamedTuple):
    """One member, from its last sample or its start until `at`."""

    grant: Grant
    rank: int
    at: float
    span_s: float
    used_s: float  # also by processes that came and went unseen, so no less than by `threads`
    total_s: float  # since its start
    mem: int  # resident bytes
    cpus: tuple[int, ...]  # assigned to it, by the machine's own ids
    threads: list[ThreadSample]


class _Seen(NamedTuple):
    stat: ProcStat
    waited_s: float
    is_single: bool  # the only thread that its process has been seen to have


class Gauge:
    def __init__(self, grant: Grant, rank: int) -> None:
        self.grant, self.rank = grant, rank
        self._at = grant.started_at  # None if it was adopted: its first sample is the baseline
        self._total_s = 0.0
        self._processes: dict[int, tuple[ProcStat, dict[int, _Seen]]] = {}

    def read(self, tree: list[int], now: float) -> Sample | None:
        """Blocks. `tree` is the shepherd and then the member's processes."""
        shepherd = procfs.stat(f"/proc/{tree[0]}")
        if not shepherd:
            return None
        before, self._processes = self._processes, {}
        channel, total_s = self.grant.processes[self.rank].channel, 0.0
        if channel and channel.answered:  # until then, what earlier members used is not known
            total_s = shepherd.reaped_s - channel.earlier_cpu_s
        mem, span_s = 0, now - (self._at or now)
        threads: list[ThreadSample] = []
        for pid in tree[1:]:
            if stat := procfs.stat(f"/proc/{pid}"):
                total_s, mem = total_s + stat.own_s + stat.reaped_s, mem + stat.rss
                was, seen = before.get(pid, (None, {}))
                if stat != was or stat.state == _RUNNABLE:  # else none of its threads has run
                    self._processes[pid] = stat, _look_at_threads(pid, stat, seen)
                else:
                    self._processes[pid] = stat, seen
                for tid, it in self._processes[pid][1].items():
                    threads.append(_between(pid, tid, seen.get(tid), it, span_s))
        # A child that is reaped while we read is missed once, and counted at the next look.
        used_s, since = max(total_s - self._total_s, 0), self._at
        self._total_s, self._at = self._total_s + used_s, now
        if since is None:
            with suppress(OSError, IndexError):
                found = tuple(sorted(os.sched_getaffinity(tree[1])))
                self.grant.pinned.setdefault(self.rank, found)
            return None
        cpus = self.grant.pinned.get(self.rank, ())
        figures = now, span_s, used_s, self._total_s, mem
        return Sample(self.grant, self.rank, *figures, cpus, threads)


def _look_at_threads(pid: int, whole: ProcStat, before: dict[int, _Seen]) -> dict[int, _Seen]:
    """A process's own figures include its past threads, so they do for one that had no others."""
    is_single = whole.threads == 1 and all(it.is_single for it in before.values())
    seen = {}
    for tid in (pid,) if is_single else procfs.threads(pid):
        directory, was = f"/proc/{pid}/task/{tid}", before.get(tid)
        stat = whole if is_single else procfs.stat(directory)
        if stat and stat.state != _ZOMBIE:
            is_asleep = was and was.stat.own_s == stat.own_s and stat.state != _RUNNABLE
            waited_s = was.waited_s if was and is_asleep else procfs.waited_s(directory)
            seen[tid] = _Seen(stat, waited_s, is_single)
    return seen


def _between(pid: int, tid: int, was: _Seen | None, now: _Seen, span_s: float) -> ThreadSample:
    used_s = max(now.stat.own_s - (was.stat.own_s if was else 0), 0)
    waited_s = now.waited_s - (was.waited_s if was else 0)
    if not waited_s and now.stat.state == _RUNNABLE:  # a wait is counted only when it is over
        waited_s = span_s
    waited_s = max(min(waited_s, span_s - used_s), 0)
    return ThreadSample(pid, tid, now.stat.name, now.stat.cpu, used_s, waited_s)

"""`coallocate` with the CPU manager beside exclusive `fcfs`, on one node with two real CPUs.

Each pair of runs has the same jobs in the same random order. A job does a fixed amount of
hashing, and notes on which CPU it did each step, so the check on rigid jobs trusts no daemon.
"""

import argparse
import hashlib
import json
import os
import random
import statistics
import sys
import time
from typing import NamedTuple

from benchmarks.report import Report
from harness.cluster import Cluster

CPUS = 2
STEP_S = 0.01
# Student's t for a two-sided 95% interval, by degrees of freedom; beyond these, the last
T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

PROGRAM = """
import ctypes, hashlib, json, sys, time
rounds, steps, pause_s = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
where, notes = ctypes.CDLL(None).sched_getcpu, []
for step in range(1, steps + 1):
    began, used, cpu = time.monotonic(), time.thread_time(), where()
    hashlib.pbkdf2_hmac("sha256", b"", b"", rounds)
    notes.append((began, time.monotonic(), time.thread_time() - used, cpu, where()))
    if pause_s and step % 5 == 0:
        time.sleep(5 * pause_s)
print(json.dumps(notes))
"""


class Kind(NamedTuple):
    terms: str
    duty: float  # the part of its time in which its one thread computes


RIGID, BUSY = Kind("cpus=1", 1), Kind("cpus=1/malleable", 1)
WAITING = Kind("cpus=1/malleable", 0.5)
SERIAL = Kind("cpus=2/malleable", 1)  # it leaves one of its CPUs idle
BUSY_JOBS = 4
HALF_IDLE = [WAITING] * 2 + [SERIAL] * 4


class Step(NamedTuple):
    began: float
    ended: float
    used_s: float
    first_cpu: int
    last_cpu: int


class Run(NamedTuple):
    makespan_s: float
    used_s: float  # by all the jobs' steps
    taken_s: float  # by other jobs, on a rigid job's CPU while it ran
    rigid_share: float  # the rigid jobs' CPU time for each second that they ran


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="that a job takes alone")
    some = range(1, BUSY_JOBS + 1)
    parser.add_argument("--rigid", type=int, choices=some, default=1, help="of the busy jobs")
    parser.add_argument("--seed", type=int, default=0, help="of the first pair's order")
    options = parser.parse_args()
    if options.pairs < 2 or len(os.sched_getaffinity(0)) < CPUS:
        parser.error(f"it takes two pairs at least, and {CPUS} CPUs")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CPUS])
    report, rounds, pairs = Report("Co-allocation"), _rounds_in_a_step(), []
    with Cluster("name=a", mount=False) as cluster, cluster.connect() as api:
        for seed in range(options.seed, options.seed + options.pairs):
            jobs = [RIGID] * options.rigid + [BUSY] * (BUSY_JOBS - options.rigid) + HALF_IDLE
            random.Random(seed).shuffle(jobs)
            turns = ("fcfs", "coallocate")[:: -1 if seed % 2 else 1]
            runs = {it: _run(api, it, jobs, rounds, options.seconds) for it in turns}
            pairs.append((runs["fcfs"], runs["coallocate"]))
            alone, shared = (run.makespan_s for run in pairs[-1])
            report.row(f"order {seed}: last job ends", shared, "s", peer=("fcfs", alone))
    _sum_up(report, pairs)
    return report.status


def _sum_up(report: Report, pairs: list[tuple[Run, Run]]) -> None:
    sooner, margin = _interval([100 * (1 - new.makespan_s / old.makespan_s) for old, new in pairs])
    report.row(f"sooner than fcfs, ± {margin:.1f} (95%)", sooner, "%", at_least=25)
    old, new = (
        statistics.mean(100 * it.used_s / it.makespan_s / CPUS for it in runs)
        for runs in zip(*pairs, strict=True)
    )
    report.row("CPUs busy", new, "%", peer=("fcfs", old))
    taken_s = sum(new.taken_s for _, new in pairs)
    report.row("other jobs' time on rigid jobs' CPUs", taken_s, "s", at_most=0)
    _, margin = _interval([100 * (new.rigid_share - old.rigid_share) for old, new in pairs])
    old, new = (
        statistics.mean(100 * it.rigid_share for it in runs) for runs in zip(*pairs, strict=True)
    )
    report.row(f"a rigid job has its CPU, ± {margin:.1f} (95%)", new, "%", peer=("fcfs", old))


def _run(api, discipline: str, kinds: list[Kind], rounds: int, seconds: float) -> Run:
    api.write("policy/ctl", f"discipline {discipline}\n")
    api.write("nodes/a/ctl", "drain\n")
    jobs = []
    for kind in kinds:
        steps, pause_s = round(seconds * kind.duty / STEP_S), STEP_S * (1 / kind.duty - 1)
        argv = [sys.executable, "-ISc", PROGRAM, *map(str, (rounds, steps, pause_s))]
        jobs.append(api.submit(argv, on=f"{kind.terms}/mem=128M"))
    began = time.monotonic()
    api.write("nodes/a/ctl", "resume\n")
    if max(job.wait() for job in jobs):
        raise RuntimeError(f"a job failed: {[job.info()['reason'] for job in jobs]}")
    makespan_s = time.monotonic() - began
    notes = [[Step(*step) for step in json.loads(job.stdout())] for job in jobs]
    rigid = [steps for kind, steps in zip(kinds, notes, strict=True) if kind is RIGID]
    rigid_s = sum(steps[-1].ended - steps[0].began for steps in rigid)
    return Run(
        makespan_s,
        sum(step.used_s for steps in notes for step in steps),
        sum(_taken_s(own, other) for own in rigid for other in notes if other is not own),
        sum(step.used_s for steps in rigid for step in steps) / rigid_s,
    )


def _taken_s(rigid: list[Step], other: list[Step]) -> float:
    """A step counts in full if it began or ended on the rigid job's CPU while that ran."""
    cpu, start, end = rigid[0].first_cpu, rigid[0].began, rigid[-1].ended
    return sum(
        it.used_s
        for it in other
        if (it.first_cpu == cpu and start < it.began < end)
        or (it.last_cpu == cpu and start < it.ended < end)
    )


def _rounds_in_a_step() -> int:
    def trial_s() -> float:
        began = time.thread_time()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)
        return time.thread_time() - began

    return round(50_000 * STEP_S / statistics.median(trial_s() for _ in range(15)))


def _interval(values: list[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% confidence interval."""
    t = T_95[min(len(values) - 1, len(T_95)) - 1]
    return statistics.mean(values), t * statistics.stdev(values) / len(values) ** 0.5


if __name__ == "__main__":
    sys.exit(main())

"""The live queue: its order beside the simulator's, and what waiting jobs cost.

python -m benchmarks.queueing LOG [--jobs N] [--seconds S] [--waiting N]
"""

import argparse
import sys
import time
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import psutil

from benchmarks.report import Report, seconds
from harness.cluster import Cluster
from uemfs.policies import logs
from uemfs.policies.settings import PolicySettings, check
from uemfs.policies.simulation.replay_log import ReplayLog, prepare
from uemfs.policies.simulation.simulator import replay

RESOLUTION = 600  # events lie at least this part of the schedule apart
PASSING = 200  # short jobs that are timed
QUIET_S = 5


def stretch(whole: ReplayLog, count: int, settings: PolicySettings) -> ReplayLog:
    """The first run of jobs in which some wait and pass, and whose events stay well apart."""
    for first in range(len(whole.jobs) - count):
        span = slice(first, first + count)
        trace = replace(whole, jobs=whole.jobs[span], runs=whole.runs[span])
        starts = replay(trace, settings)
        events = sorted([*(job.submitted for job in trace.jobs), *_ends(trace, starts)])
        gap = min(later - earlier for earlier, later in pairwise(events))
        waited = sum(start > job.submitted for job, start in zip(trace.jobs, starts, strict=True))
        passes = starts != sorted(starts) or settings.discipline == "fcfs"
        if passes and waited >= count / 3 and gap >= (events[-1] - events[0]) / RESOLUTION:
            return trace
    sys.exit(f"the log has no such run of {count} jobs; try fewer")


def order(report: Report, whole: ReplayLog, discipline: str, count: int, length_s: float) -> None:
    """The jobs run as sleeps, with all times scaled so that the schedule takes `length_s`."""
    settings = check({"discipline": discipline}, {})
    trace = stretch(whole, count, settings)
    predicted, origin = replay(trace, settings), trace.jobs[0].submitted
    scale = length_s / (max(_ends(trace, predicted)) - origin)
    chosen = {"policy.discipline": discipline}
    site = Cluster(f"cpus={trace.processors}", settings=chosen, mount=False)
    with site, site.connect() as api:
        api.run(["true"])  # the first job of a cluster is slower
        began, live = time.monotonic(), []
        for job, run in zip(trace.jobs, trace.runs, strict=True):
            time.sleep(max(0, began + (job.submitted - origin) * scale - time.monotonic()))
            terms = f"cpus={job.size}/time={job.limit * scale:.3f}s"
            live.append(api.submit(["sleep", f"{run * scale:.3f}"], on=terms))
        for one in live:
            one.wait()
        started = [float(one.info()["started"]) for one in live]
    pairs = [(i, j) for i, j in combinations(range(count), 2) if predicted[i] != predicted[j]]
    passes = sum(predicted[j] < predicted[i] for i, j in pairs)
    swapped = sum((predicted[i] < predicted[j]) != (started[i] < started[j]) for i, j in pairs)
    late = max(
        abs(at - started[0] - (then - origin) * scale)
        for at, then in zip(started, predicted, strict=True)
    )
    report.row(
        f"{discipline}, from job {trace.jobs[0].id}: passes in {len(pairs)} pairs", passes, ""
    )
    report.row("  pairs in another order when live", swapped, "", at_most=0)
    report.row("  the start furthest from its prediction", late, "s")


def _ends(trace: ReplayLog, starts: list[float]) -> list[float]:
    return [start + run for start, run in zip(starts, trace.runs, strict=True)]


def cost(report: Report, count: int, kinds: int) -> None:
    """Short jobs pass through a queue in which `count` wide ones wait for a running job."""
    with Cluster("cpus=4", mount=False) as site, site.connect() as api:
        registry = site.daemons()["root"]

        def cpu_per_job() -> float:
            before = _cpu_s(registry)
            for job in [api.submit(["true"], on="time=1m") for _ in range(PASSING)]:
                job.wait()
            return (_cpu_s(registry) - before) / PASSING

        api.submit(["sleep", "3600"], on="cpus=2/time=1h")
        alone, memory = cpu_per_job(), registry.memory_info().rss
        for number in range(count):
            last = api.submit(["true"], on=f"cpus=4/time={60 + number % kinds}s")
        grown = (registry.memory_info().rss - memory) / count / 1000
        report.row(f"{count} waiting, of {kinds} kinds: memory of each", grown, "kB")
        report.row(
            "  registry CPU for a short job", cpu_per_job(), "s", peer=("none waiting", alone)
        )
        report.row("  info of the last", seconds(last.info), "s")
        before = _cpu_s(registry)
        time.sleep(QUIET_S)
        report.row("  registry CPU at rest", 100 * (_cpu_s(registry) - before) / QUIET_S, "%")


def _cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a workload log, such as that of KTH-SP2")
    parser.add_argument("--jobs", type=int, default=12, help="how many of its jobs to run")
    parser.add_argument("--seconds", type=float, default=60, help="for each schedule; 0 skips them")
    parser.add_argument("--waiting", type=int, default=5000)
    options = parser.parse_args()
    report = Report("The live queue")
    whole = prepare(logs.read(options.log), check({}, {}))
    for discipline in ("fcfs", "easy") if options.seconds else ():
        order(report, whole, discipline, options.jobs, options.seconds)
    for kinds in (10, options.waiting) if options.waiting else ():
        cost(report, options.waiting, kinds)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

"""How well a schedule served its jobs and used its machine."""

from collections.abc import Sequence
from typing import NamedTuple

from uemfs.policies.simulation.replay_log import ReplayLog

SLOWDOWN_BOUND_S = 10  # shorter jobs count as this long, or they would swamp the mean

# The sign turns each into a cost, of which less is better.
SIGNS = {
    "mean_wait": 1,
    "max_wait": 1,
    "mean_bounded_slowdown": 1,
    "utilisation": -1,
    "period_utilisation": -1,
}


class ScheduleMetrics(NamedTuple):
    jobs: int
    skipped: int
    mean_wait: float  # seconds
    max_wait: float
    mean_bounded_slowdown: float
    utilisation: float  # 0 to 1, from the first submission to the last end
    period_utilisation: float  # the mean over unbroken periods in which a job is present


def measure(log: ReplayLog, starts: Sequence[float]) -> ScheduleMetrics:
    waits, slowdowns = [], 0.0
    periods = []  # (processor seconds, length)
    opened = closes = first = log.jobs[0].submitted
    used = 0.0
    for job, run, start in zip(log.jobs, log.runs, starts, strict=True):
        if job.submitted > closes:
            periods.append((used, closes - opened))
            opened, used = job.submitted, 0.0
        used += job.size * run
        if start + run > closes:
            closes = start + run
        wait = start - job.submitted
        waits.append(wait)
        slowdown = (wait + run) / (run if run > SLOWDOWN_BOUND_S else SLOWDOWN_BOUND_S)
        slowdowns += slowdown if slowdown > 1 else 1
    periods.append((used, closes - opened))

    def utilisation(used: float, length: float) -> float:
        return used / (log.processors * length) if length > 0 else 0.0

    return ScheduleMetrics(
        jobs=len(waits),
        skipped=log.skipped.total(),
        mean_wait=sum(waits) / len(waits),
        max_wait=max(waits),
        mean_bounded_slowdown=slowdowns / len(waits),
        utilisation=utilisation(sum(used for used, _ in periods), closes - first),
        period_utilisation=sum(utilisation(*period) for period in periods) / len(periods),
    )

"""Backfilling in a weighted order, which favours small and short jobs but starves none."""

from functools import cache
from heapq import nsmallest
from math import inf, log, sqrt
from operator import attrgetter

from uemfs.policies.disciplines import History, Job, Machine, Parameter, Values, Waiting

PARAMETERS = {
    "WAIT": Parameter(0.2, 0, 1),
    "SIZE": Parameter(0.4, -1, 1),  # below 0, wide jobs go first
    "TIME": Parameter(0.4, 0, 1),
    "PREDICTED": Parameter(0.75, 0, 1),
    "SHARE": Parameter(0.5, 0, 5),
    "PATIENCE": Parameter(12, 0.01, 168, logarithmic=True),  # hours until a job is due
    "BRIEF": Parameter(40, 0.1, 240, logarithmic=True),  # minutes; such jobs may pass due ones
}
BOUNDS = ["max_wait=easy"]  # left free, a search would buy a better mean with a few long waits

OVERDUE = 4  # times the patience; from then on not even brief jobs pass
GUARDED = 8  # the oldest jobs that get holds; each costs time, and more change little

_INSTANT_S = 10  # times well below this count alike
_UNLIMITED_S = 365 * 86400  # what a job with no limit counts as
_AGE = attrgetter("number")


def decide(
    now: float, waiting: Waiting, machine: Machine, history: History, values: Values
) -> None:
    patience, brief = values["PATIENCE"] * 3600, values["BRIEF"] * 60

    @cache
    def cost(job: Job) -> float:
        # Logarithms make the weights exponents, which mean the same on any machine.
        return (
            values["SIZE"] * log(job.size)
            + values["TIME"] * log(min(job.limit, _UNLIMITED_S))
            + values["PREDICTED"] * log(min(history.predicted_run(job), _UNLIMITED_S) + _INSTANT_S)
            + values["SHARE"] * history.share(job.user)
            - values["WAIT"] * log(max(now - job.submitted, 0) + _INSTANT_S)
            - job.priority
        )

    def protected(job: Job) -> list[tuple[Job, float]]:
        """The jobs that it must not delay, each with the time from which that holds."""
        oldest = nsmallest(GUARDED, waiting.leaders, key=_AGE)
        end = now + job.limit if job.limit < inf else now
        is_brief = sqrt(job.limit * history.predicted_run(job)) <= brief
        if is_brief and end < oldest[0].submitted + OVERDUE * patience:
            oldest.clear()
        due = [(old, old.submitted + patience) for old in oldest if old.number < job.number]
        if waiting.leaders[0].priority > job.priority:
            due.append((waiting.leaders[0], now))
        return [(other, time) for other, time in due if time <= end]

    while passing := machine.fitting(waiting.leaders):
        best = min(passing, key=cost) if len(passing) > 1 else passing[0]
        for other, due in protected(best):
            if machine.start(other):
                break
            machine.hold(other, due)
        else:
            machine.start(best)

    if waiting.leaders:  # keeps room from jobs that bypass the queue
        oldest = min(waiting.leaders, key=_AGE)
        machine.hold(oldest, oldest.submitted + patience)

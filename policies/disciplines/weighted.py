"""Backfilling in a weighted order, which favours small and short jobs but starves none."""

from functools import cache
from math import log
from operator import attrgetter

from uemfs.policies.disciplines import History, Job, Machine, Parameter, Values, Waiting

PARAMETERS = {
    "WAIT": Parameter(0.25, 0, 1),
    "SIZE": Parameter(0.5, -1, 1),  # below 0, wide jobs go first
    "TIME": Parameter(0.25, 0, 1),
    "PREDICTED": Parameter(0.75, 0, 1),
    "SHARE": Parameter(1, 0, 5),
    "PATIENCE": Parameter(24, 0.01, 168, logarithmic=True),  # hours until a job is due
}
BOUNDS = ["max_wait"]  # left free, a search would buy a better mean with a few very long waits

_BRIEF_S = 10  # times well below this count alike
_UNLIMITED_S = 365 * 86400  # what a job with no limit counts as
_AGE = attrgetter("number")


def decide(
    now: float, waiting: Waiting, machine: Machine, history: History, values: Values
) -> None:
    patience = values["PATIENCE"] * 3600

    @cache
    def cost(job: Job) -> float:
        # Logarithms make the weights exponents, which mean the same on any machine.
        return (
            values["SIZE"] * log(job.size)
            + values["TIME"] * log(min(job.limit, _UNLIMITED_S))
            + values["PREDICTED"] * log(min(history.predicted_run(job), _UNLIMITED_S) + _BRIEF_S)
            + values["SHARE"] * history.share(job.user)
            - values["WAIT"] * log(max(now - job.submitted, 0) + _BRIEF_S)
            - job.priority
        )

    def best(jobs: list[Job]) -> Job:
        return min(jobs, key=cost) if len(jobs) > 1 else jobs[0]

    # Ageing: jobs that are due go first, in order of age.
    while waiting.leaders:
        oldest = min(waiting.leaders, key=_AGE)
        if now < oldest.submitted + patience or not machine.start(oldest):
            break

    # Others may pass the oldest job that does not fit, but not keep it beyond its due time.
    if blocked := [job for job in waiting.leaders if not machine.fits(job)]:
        oldest = min(blocked, key=_AGE)
        machine.hold(
            oldest, now if oldest is best(waiting.leaders) else oldest.submitted + patience
        )

    while waiting.leaders:
        first = best(waiting.leaders)
        if not machine.start(first):
            machine.hold(first)
            break
    while passing := machine.fitting(waiting.leaders):
        machine.start(best(passing))

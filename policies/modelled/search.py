"""The best placement of a model's jobs, found by trying them all."""

from collections.abc import Sequence
from itertools import combinations, islice
from math import comb, prod

from uemfs.policies.app_history import AppHistory
from uemfs.policies.modelled.model import Model, Submission
from uemfs.policies.modelled.replay import ModelPlacement, replay
from uemfs.policies.placement import Cluster
from uemfs.policies.settings import PolicySettings

MAX_PLACEMENTS = 20_000


def turnaround(schedule: Sequence[ModelPlacement]) -> float:
    """The mean time from submission to end."""
    return sum(job.wait + job.seconds for job in schedule) / max(len(schedule), 1)


def best(model: Model, settings: PolicySettings) -> list[ModelPlacement]:
    """The schedule with the least turnaround. The discipline still says when each job starts."""
    choices = _Choices()
    winner = replay(model, settings, choices.choose, AppHistory({}))
    tried = 1
    while choices.advance():
        if (tried := tried + 1) > MAX_PLACEMENTS or prod(choices.counts) > MAX_PLACEMENTS:
            raise ValueError(f"there are over {MAX_PLACEMENTS:,} placements; use fewer jobs")
        schedule = replay(model, settings, choices.choose, AppHistory({}))
        winner = min(winner, schedule, key=turnaround)
    return winner


class _Choices:
    """Counts through every combination of choices, with a digit for each placement."""

    def __init__(self) -> None:
        self.counts: list[int] = []  # how many choices each placement has
        self._picks: list[int] = []
        self._step = 0

    def choose(self, job: Submission, cluster: Cluster, now: float) -> tuple[Sequence[str], str]:
        names, num = [node.name for node in cluster.nodes], job.query.num
        if self._step == len(self._picks):
            self._picks.append(0)
            self.counts.append(comb(len(names), num))
        pick, self._step = self._picks[self._step], self._step + 1
        return next(islice(combinations(names, num), pick, None), ()), "by exhaustive search"

    def advance(self) -> bool:
        self._step = 0
        while self._picks and self._picks[-1] + 1 >= self.counts[-1]:
            del self._picks[-1], self.counts[-1]
        if self._picks:
            self._picks[-1] += 1
        return bool(self._picks)

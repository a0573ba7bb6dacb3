"""Use the OS configuration on which the job's application has run fastest, at this size.

Only recent runs count, so one that slows down loses its place. The others are tried again now
and then, in case one has sped up: the slower it was, the more seldom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf, log, sqrt
from statistics import median, pstdev

from uemfs.model.systems import configuration
from uemfs.policies.placement import Cluster, Node, Proposal, Request

FIRST_TRIES = 2  # a first run often meets cold caches
WINDOW = 5  # runs of one configuration that its estimate rests on
HORIZON = 20  # runs of any configuration, after which one is out of date
RETRY_COST = 0.02  # the share of time that trying a slower configuration again may cost
MAX_AGE = 100  # runs, after which even the slowest is tried again


@dataclass(frozen=True)
class _ConfigRuns:
    config: str
    seconds: Sequence[float]  # of its recent runs; infinite for one that failed
    tries: int  # ever, those that are running included
    age: int  # runs elsewhere since its last; 0 while one is running

    @property
    def usual(self) -> float:
        return median(self.seconds) if self.seconds else inf

    @property
    def optimistic(self) -> float:
        """The median less the standard error, so that a few unlucky runs do not hide the best."""
        logs = [log(each) for each in self.seconds if each < inf]
        return self.usual * exp(-pstdev(logs) / sqrt(len(logs))) if logs else inf

    def is_due(self, best: "_ConfigRuns") -> bool:
        loss = self.usual / best.usual - 1 if self.usual < inf else inf
        return self.age >= min(max(HORIZON, loss / RETRY_COST), MAX_AGE)

    def __str__(self) -> str:
        if not self.seconds:
            return f"{self.config}: no run has ended"
        figure = f"{self.usual:.4g} s" if self.usual < inf else "fails"
        return f"{self.config}: {figure}, by the last {len(self.seconds)} of {self.tries} runs"


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    nodes = sorted(cluster.nodes, key=lambda node: node.free("cpus"))
    if not request.app or not nodes:
        return Proposal(nodes, "no app= to learn about, so fewest free CPUs first")
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        groups.setdefault(configuration(node.info), []).append(node)
    options = sorted((_option(config, cluster) for config in groups), key=lambda it: it.optimistic)
    # A run on unlike nodes would say nothing of either kind.
    whole = [option for option in options if len(groups[option.config]) >= request.num]
    first, reason = _choose(whole) if whole else (options[0], "too few alike, so beginning with")
    order = [first, *(option for option in options if option is not first)]
    ranked = [node for option in order for node in groups[option.config]]
    return Proposal(ranked, f"{reason} {first.config}", list(map(str, options)))


def _choose(options: list[_ConfigRuns]) -> tuple[_ConfigRuns, str]:
    best, newest = options[0], min(options, key=lambda option: option.tries)
    if len(options) == 1:
        return best, "the only choice is"
    if newest.tries < FIRST_TRIES or not any(option.seconds for option in options):
        return newest, "trying"
    if best.optimistic == inf:
        return max(options, key=lambda option: option.age), "all have failed, so trying"
    if due := next((option for option in options[1:] if option.is_due(best)), None):
        return due, "trying again"
    return best, f"fastest, at {best.usual:.4g} s, is"


def _option(config: str, cluster: Cluster) -> _ConfigRuns:
    runs = cluster.runs
    ages = [age for age, run in enumerate(reversed(runs)) if run.os_config == config]
    recent = [age for age in ages[:WINDOW] if age - ages[0] < HORIZON]
    running = cluster.running.get(config, 0)
    seconds = [runs[-1 - age].seconds for age in recent]
    return _ConfigRuns(config, seconds, len(ages) + running, 0 if running or not ages else ages[0])

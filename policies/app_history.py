"""What earlier runs and the admin's rules say of each application."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any, TypeVar

from uemfs.model.query import Query
from uemfs.model.systems import configuration
from uemfs.policies.placement import Cluster, Node, Run
from uemfs.policies.traits import MEASURES, Traits

KEPT_RUNS = 200  # of one application at one size
TRAIT_RUNS = 9
MAX_KINDS = 2000  # those not run for longest are forgotten

Rules = Mapping[str, Mapping[str, Any]]  # by application: the fields of Traits that are fixed

_K = TypeVar("_K")
_V = TypeVar("_V")


class AppHistory:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._runs: dict[object, deque[Run]] = {}
        self._measured: dict[str, deque[Traits]] = {}

    def add(self, query: Query, run: Run, measured: Traits | None) -> None:
        """In the order in which they ended."""
        _touch(self._runs, _kind(query), KEPT_RUNS).append(run)
        if measured:
            _touch(self._measured, query.app, TRAIT_RUNS).append(measured)

    def traits(self, app: str) -> Traits | None:
        measured, rule = self._measured.get(app), self._rules.get(app)
        if not measured:
            return None if rule is None else Traits(**rule)
        usual: dict[str, Any] = {
            name: median(getattr(run, name) for run in measured) for name in MEASURES
        }
        # A run can have been given fewer CPUs than it would use, but never more than it used.
        usual["parallelism"] = max(run.parallelism for run in measured)
        return replace(Traits(**usual), **(rule or {}))

    def cluster(self, query: Query, nodes: Sequence[Node], all_nodes: Iterable[Node]) -> Cluster:
        """What a policy is shown. `all_nodes` includes the nodes that have no room."""
        apps = {query.app, *(app for node in nodes for app in node.apps)}
        traits = {app: known for app in apps if (known := self.traits(app))}
        running: Counter[str] = Counter()
        for node in all_nodes:
            if count := node.apps.count(query.app):
                running[configuration(node.info)] += count
        jobs = {config: -(-count // query.num) for config, count in running.items()}
        return Cluster(nodes, traits, tuple(self._runs.get(_kind(query), ())), jobs)


def _kind(query: Query) -> object:
    """An application and a size: the nodes, and what is asked of each."""
    return query.app, query.num, query.whole, query.has_cpus, *sorted(query.amounts.items())


def _touch(table: dict[_K, deque[_V]], key: _K, length: int) -> deque[_V]:
    """The entries of a key, which becomes the most recently used."""
    entries = table[key] = table.pop(key, deque(maxlen=length))
    if len(table) > MAX_KINDS:
        del table[next(iter(table))]
    return entries

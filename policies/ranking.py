"""Running a placement policy, in a form that can be sent to another process."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from uemfs.model.query import Query
from uemfs.policies import plugins
from uemfs.policies.placement import Cluster, Request

GROUP = "uemfs.placement"
DEFAULT = "pack"


class Ranking(NamedTuple):
    names: list[str]  # of the nodes to use, best first
    reason: str
    details: list[str]


def verify(policy: str, modules: Mapping[str, Path]) -> None:
    """Raise ValueError unless it loads, and is a placement policy."""
    if not callable(getattr(plugins.load(GROUP, policy, modules), "place", None)):
        raise ValueError(f"{policy} is no placement policy: it has no function `place`")


def request_of(query: Query, user: str) -> Request:
    asked = query.num, dict(query.amounts), query.time_s, query.app
    return Request(user, query.terms, *asked, query.has_cpus, query.whole)


def rank(
    policy: str, modules: Mapping[str, Path], request: Request, cluster: Cluster, now: float
) -> Ranking:
    """As the policy has it, but a noisy job and a sensitive one share a node only if they must."""
    offered = {node.name: node for node in cluster.nodes}
    proposal = plugins.load(GROUP, policy, modules).place(request, cluster, now)
    names = [name for name in dict.fromkeys(it.name for it in proposal.nodes) if name in offered]
    reason, details = str(proposal.reason), list(map(str, proposal.details))
    if own := cluster.traits.get(request.app):
        foes = {app for app, traits in cluster.traits.items() if own.clashes_with(traits)}
        apart = sorted(names, key=lambda name: not foes.isdisjoint(offered[name].apps))
        passed_over = set(names[: request.num]).difference(apart[: request.num])
        if shunned := foes.intersection(app for it in passed_over for app in offered[it].apps):
            reason += f"; kept apart from {', '.join(sorted(shunned))}"
        names = apart
    return Ranking(names, reason, details)

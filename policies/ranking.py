"""Running a placement policy, in a form that can be sent to another process."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from uemfs.policies import plugins
from uemfs.policies.placement import Cluster, Node, Request

GROUP = "uemfs.placement"
DEFAULT = "pack"


def verify(policy: str, modules: Mapping[str, Path]) -> None:
    """Raise ValueError unless it loads, and is a placement policy."""
    if not callable(getattr(plugins.load(GROUP, policy, modules), "place", None)):
        raise ValueError(f"{policy} is no placement policy: it has no function `place`")


def rank(
    policy: str, modules: Mapping[str, Path], request: Request, nodes: Sequence[Node], now: float
) -> tuple[list[str], str]:
    """The names of the nodes that the policy would use, best first, and its reason."""
    proposal = plugins.load(GROUP, policy, modules).place(request, Cluster(nodes), now)
    offered = {node.name for node in nodes}
    names = dict.fromkeys(node.name for node in proposal.nodes)
    return [name for name in names if name in offered], str(proposal.reason)

"""Use the emptiest nodes first, so that jobs disturb one another least."""

from uemfs.policies.placement import Cluster, Node, Proposal, Request

REASON = "smallest share of CPUs reserved first"


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(sorted(cluster.nodes, key=sort_key), REASON)


def sort_key(node: Node) -> tuple[float, int]:
    free = node.free("cpus")
    return 1 - free / node.total("cpus"), -free

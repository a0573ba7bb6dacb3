"""Take the first nodes that fit, whatever they run: the baseline for the other policies."""

from uemfs.policies.placement import Cluster, Node, Proposal, Request

REASON = "first by name"


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(cluster.nodes, REASON)


def sort_key(node: Node) -> tuple[()]:
    return ()

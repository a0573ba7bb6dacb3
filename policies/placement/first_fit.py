"""Take the first nodes that fit, whatever they run: the baseline for the other policies."""

from uemfs.policies.placement import Cluster, Proposal, Request


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(cluster.nodes, "first by name")

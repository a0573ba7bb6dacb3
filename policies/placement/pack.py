"""Fill the nodes that are in use first, so that whole ones stay free for large jobs."""

from uemfs.policies.placement import Cluster, Node, Proposal, Request

REASON = "fewest free CPUs first"


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(sorted(cluster.nodes, key=sort_key), REASON)


def sort_key(node: Node) -> tuple[bool, int]:
    free = node.free("cpus")
    return free == node.total("cpus"), free

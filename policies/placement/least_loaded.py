"""Use the nodes that measure least busy, whatever is reserved on them."""

from uemfs.policies.placement import Cluster, Node, Proposal, Request

READS = ("load",)
REASON = "lowest load per CPU first"


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(sorted(cluster.nodes, key=sort_key), REASON)


def sort_key(node: Node) -> tuple[float, int]:
    return node.load / node.total("cpus"), -node.free("cpus")

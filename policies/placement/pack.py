"""Fill the nodes that are in use first, so that whole ones stay free for large jobs."""

from uemfs.policies.placement import Cluster, Node, Proposal, Request


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(sorted(cluster.nodes, key=_room), "fewest free CPUs first")


def _room(node: Node) -> tuple[bool, int]:
    free = node.free("cpus")
    return free == node.total("cpus"), free

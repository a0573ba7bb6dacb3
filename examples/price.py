"""A placement policy that weighs each node's `price` tag against its load.

Name it in the registry's configuration, and tag the nodes, as with `price = 0.40`:

    [policy]
    place = "price"
    modules = { price = "price.py" }
"""

import math

from uemfs.policies.placement import Cluster, Node, Proposal, Request

PRICE_OF_LOAD = 1.0  # what we would pay to have an idle node instead of a fully busy one


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    return Proposal(sorted(cluster.nodes, key=cost), "lowest price plus load first")


def cost(node: Node) -> float:
    return price(node) + PRICE_OF_LOAD * node.load / node.total("cpus")


def price(node: Node) -> float:
    """A node whose price is missing, or is no number, is the last resort."""
    try:
        return float(node.info["price"])
    except (KeyError, ValueError):
        return math.inf

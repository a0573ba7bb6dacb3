"""Use the nodes whose features are nearest to what the job's application needs.

Each feature runs from 0 to 1, for nodes and jobs alike. The nearest nodes, taken one by one,
are also the set with the least sum of distances.
"""

from contextlib import suppress
from math import dist
from typing import NamedTuple

from uemfs.policies.placement import Cluster, Node, Proposal, Request
from uemfs.policies.traits import Traits

LOUD_NOISE = 0.2  # the share of time lost on a node that is as noisy as can be
NOISE_STEPS = 4  # coarse, so that jitter in the probe leaves ties for the load to break
MOST_DETAILS = 20


class Vector(NamedTuple):
    cpus: float  # that the node would give; that the job would keep busy
    syscalls: float  # how cheap the node makes them; how many the job makes
    kernel: float  # whether the node runs it on Linux; how much time the job spends there
    noise: float  # the node's; what the job puts up with, by how often it is switched out

    def __str__(self) -> str:
        return " ".join(f"{name}={value:.2f}" for name, value in self._asdict().items())


def place(request: Request, cluster: Cluster, now: float) -> Proposal:
    traits = cluster.traits.get(request.app)
    widest = max((_cpus(node, request) for node in cluster.nodes), default=1)
    # An unknown job gets the most, since a run cannot show more parallelism than it had CPUs.
    wanted = traits.parallelism if traits else widest
    wanted = request.amounts["cpus"] if request.has_cpus else wanted
    most = max(wanted, widest)
    job = _job_vector(traits, wanted / most)
    vectors = {node.name: _node_vector(node, _cpus(node, request) / most) for node in cluster.nodes}
    distances = {name: round(dist(job, vector), 2) for name, vector in vectors.items()}
    nodes = sorted(cluster.nodes, key=lambda node: (distances[node.name], *_load(node)))

    basis = request.app if traits else "an unknown program, which is taken to need Linux"
    details = [f"{basis}: {job}"] + [
        f"{node.name}: distance {distances[node.name]:.2f}, {vectors[node.name]}"
        for node in nodes[:MOST_DETAILS]
    ]
    furthest = max((distances[node.name] for node in nodes[: request.num]), default=0)
    return Proposal(nodes, f"nearest to {basis}, within {furthest:.2f}", details)


def _job_vector(traits: Traits | None, cpus: float) -> Vector:
    if traits is None:
        return Vector(cpus, 1, 1, 0)
    return Vector(cpus, traits.syscalls, traits.kernel, traits.switches)


def _node_vector(node: Node, cpus: float) -> Vector:
    is_linux = float("os_partition" not in node.info)
    noise = 0.0
    with suppress(KeyError, ValueError, OverflowError):
        noise = round(float(node.info["noise"]) / LOUD_NOISE * NOISE_STEPS) / NOISE_STEPS
    return Vector(cpus, is_linux, is_linux, min(noise, 1))


def _cpus(node: Node, request: Request) -> int:
    """Linux gives a job what it asks; a partition is taken from Linux whether used or not."""
    is_fixed = request.whole or "os_partition" in node.info
    return node.total("cpus") if is_fixed else request.amounts["cpus"]


def _load(node: Node) -> tuple[float, float]:
    """What is reserved comes first, since the load average is a minute behind."""
    cpus = node.total("cpus")
    return 1 - node.free("cpus") / cpus, node.load / cpus

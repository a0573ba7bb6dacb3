"""Real registries on three levels over 1,000 SIMULATED nodes, and then over 10,000.

Every figure is taken by a client of the root, and the growth of each is set beside the cluster's.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

import uemfs
from benchmarks.cpu import cpu_seconds
from benchmarks.report import Report, seconds
from harness.simulated_cluster import GPU_EVERY, SimulatedCluster, matches
from uemfs.daemon.local.plan import ROOT

GROUP = 1000
SETTLE_S = 3
PATIENCE_S = 60


class Figure(NamedTuple):
    value: float
    unit: str
    at_most: float | None = None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10_000], help="the sizes")
    parser.add_argument("--queries", type=int, default=300, help="of each kind")
    parser.add_argument("--rounds", type=int, default=5, help="allocations, and tens of tags")
    parser.add_argument("--idle", type=float, default=10, help="seconds to watch idle registries")
    parser.add_argument(
        "--root-first",
        action="store_true",
        help="run the root and its client ahead of all else, as on a machine of their own",
    )
    options = parser.parse_args()
    reports, costs = [], {}
    for nodes in sorted(options.nodes):
        reports.append(Report(f"{nodes:,} simulated nodes{', root first' * options.root_first}"))
        costs[nodes] = measure(reports[-1], nodes, options)
        print()
    small, large = min(costs), max(costs)
    if small < large:
        reports.append(Report(f"Growth from {small:,} to {large:,} simulated nodes"))
        for name, (value, unit, _) in costs[large].items():
            before = f"at {small:,}", costs[small][name].value
            reports[-1].row(name, value, unit, peer=before, at_most=large / small)
    return max(report.status for report in reports)


def measure(report: Report, nodes: int, options: argparse.Namespace) -> dict[str, Figure]:
    costs: dict[str, Figure] = {}

    def cost(name: str, *figure: object) -> None:
        value, unit, at_most = costs[name] = Figure(*figure)
        report.row(name, value, unit, at_most=at_most)

    with SimulatedCluster(nodes) as cluster, cluster.connect() as api:
        root, group = cluster.registries[ROOT], min(GROUP, nodes)
        empty = root.memory_info().rss
        report.row("certifying and joining all", seconds(cluster.populate), "s")
        time.sleep(SETTLE_S)
        drops = cluster.drops
        if options.root_first:
            run_first(root.pid, os.getpid())

        others = [it for it in cluster.registries.values() if it is not root]
        at_root, below, simulated = cpu_shares(
            [[root], others, cluster.rack_processes()], options.idle
        )
        cost("no jobs: the root's share of a CPU", at_root, "%")
        cost("no jobs: that of all other registries", below, "%")
        report.row("no jobs: that of the simulated nodes", simulated, "%")

        some = query_times(api, "x86/gpus=1", -(-nodes // GPU_EVERY), options.queries)
        cost(f"query, 1 node in {GPU_EVERY} matches: median", statistics.median(some), "s")
        cost(f"query, 1 node in {GPU_EVERY} matches: 99%", percentile_99(some), "s", 0.05)
        every = query_times(api, "x86/cpus=1", nodes, options.queries // 3)
        cost("query, all match: median", statistics.median(every), "s")
        cost("query, all match: 99%", percentile_99(every), "s")

        tags = [tag_time(cluster, api, mark) for mark in range(10 * options.rounds)]
        cost("a tag seen at the root: median", statistics.median(tags), "s")
        cost("a tag seen at the root: slowest", max(tags), "s", 1)

        singles = [single_time(api) for _ in range(2 * options.rounds)]
        cost("one node allocated: median", statistics.median(singles), "s")
        rounds = [group_times(api, group, nodes) for _ in range(options.rounds)]
        allocations, commands = zip(*rounds, strict=True)
        cost("a large group allocated: median", statistics.median(allocations), "s")
        cost("a large group allocated: slowest", max(allocations), "s", 2)
        cost("a command on it, until wait: median", statistics.median(commands), "s")

        grown = root.memory_info().rss - empty
        cost("the root's memory, beyond that with no node", grown / 1e6, "MB")
        report.row("that, for each node", grown / nodes / 1e3, "KB", at_most=20)
        report.row("nodes taken for dead meanwhile", cluster.drops - drops, "", at_most=0)
    return costs


def run_first(*pids: int) -> None:
    try:
        for pid in pids:
            os.sched_setscheduler(pid, os.SCHED_RR | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    except PermissionError:
        raise SystemExit("--root-first needs the right to real-time scheduling") from None


def cpu_shares(groups: list[list[psutil.Process]], window_s: float) -> list[float]:
    def used_s() -> list[float]:
        return [sum(map(cpu_seconds, group)) for group in groups]

    before, began = used_s(), time.perf_counter()
    time.sleep(window_s)
    elapsed_s = time.perf_counter() - began
    return [100 * (now - then) / elapsed_s for now, then in zip(used_s(), before, strict=True)]


def query_times(api: uemfs.Cluster, terms: str, expected: int, count: int) -> list[float]:
    """Walk, open, list and close. The third term is new each time, so no cache has its answer."""
    times = []
    for number in range(count):
        time.sleep(random.uniform(0, 0.03))  # to meet every phase of the heartbeats
        began = time.perf_counter()
        names = api.ls(f"proc/query/{terms}/mem={4096 + number}M")
        times.append(time.perf_counter() - began)
        if (found := sum(name[1:].isdigit() for name in names)) != expected:
            print(f"{terms} listed {found} nodes, not {expected}", file=sys.stderr)
            raise SystemExit(1)
    return times


def tag_time(cluster: SimulatedCluster, api: uemfs.Cluster, mark: int) -> float:
    """From before the write, which is made at the node's rack, until the root's search finds it."""
    place = random.choice(cluster.places)
    time.sleep(random.uniform(0, 0.1))
    with cluster.connect(place.rack) as rack:
        began = time.perf_counter()
        rack.write(f"nodes/{place.name}/ctl", f"tag mark={mark}\n")
        poll(lambda: matches(api, f"mark={mark}") == [place.name], 0.001)
        return time.perf_counter() - began


def single_time(api: uemfs.Cluster) -> float:
    time.sleep(0.1)
    began = time.perf_counter()
    with api.allocate(wait=False):
        return time.perf_counter() - began


def group_times(api: uemfs.Cluster, group: int, nodes: int) -> tuple[float, float]:
    began = time.perf_counter()
    with api.allocate(f"num={group}", wait=False) as job:
        allocated_s = time.perf_counter() - began
        claimed = matches(api, "cpus_free=63")
        if len(claimed) != group or set(claimed) != set(job.info()["nodes"].split(",")):
            raise RuntimeError(f"{len(claimed)} nodes have granted a CPU to num={group}")
        time.sleep(2)  # each node's first report
        began = time.perf_counter()
        job.ctl("stdin", "/dev/null")
        job.exec("true")
        if job.wait(PATIENCE_S):
            raise RuntimeError(job.info()["reason"])
        command_s = time.perf_counter() - began
    poll(lambda: len(matches(api, "cpus_free=64")) == nodes, 0.1)
    time.sleep(0.5)
    return allocated_s, command_s


def poll(condition: Callable[[], bool], pause_s: float) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"the root did not show a change within {PATIENCE_S} s")
        time.sleep(pause_s)


def percentile_99(times: Iterable[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


if __name__ == "__main__":
    sys.exit(main())

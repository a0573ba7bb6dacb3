"""What tracing costs: the daemons' CPU time beside the workload's, and the size of the trace."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.report import Report
from harness.cluster import UEM, Cluster

NODES = "name=a cpus=2", "name=b cpus=2"
AT_ONCE = 4

# Two threads, each of which computes and sleeps for random spells, so that few samples are alike.
PROGRAM = """
import random, sys, threading, time
seed, seconds, share = map(float, sys.argv[1:])
end = time.monotonic() + seconds
def work(draw):
    while (left := end - time.monotonic()) > 0:
        spell, began = min(draw.uniform(1, 6), left), time.monotonic()
        until = time.thread_time() + spell * share / 2
        while time.thread_time() < until:
            sum(range(1000))
        time.sleep(max(began + spell - time.monotonic(), 0))
threading.Thread(target=work, args=[random.Random(-seed)]).start()
work(random.Random(seed + 0.5))
"""


def daemons_seconds(cluster: Cluster) -> float:
    return sum(sum(daemon.cpu_times()[:2]) for daemon in cluster.daemons().values())


def exported_kb(cluster: Cluster, name: str) -> float:
    directory = cluster.dir / f".{name}"
    directory.mkdir()
    subprocess.run([UEM, "trace", "-o", directory / name], env=cluster.environment, check=True)
    return sum(path.stat().st_size for path in directory.iterdir()) / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=80)
    parser.add_argument("--seconds", type=float, default=600, help="of the whole run")
    parser.add_argument("--busy", type=float, default=1, help="CPUs that all jobs use together")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the trace")
    options = parser.parse_args()
    each = [str(options.seconds * AT_ONCE / options.jobs), str(options.busy / AT_ONCE)]
    report = Report(f"Tracing {options.jobs} jobs")
    with (
        Cluster(*NODES, mount=False) as cluster,
        Cluster(*NODES, mount=False) as idle,
        cluster.connect() as api,
    ):
        time.sleep(10)  # the probes of a node's start
        before, began = [daemons_seconds(it) for it in (cluster, idle)], time.monotonic()
        argvs = ([sys.executable, "-Sc", PROGRAM, str(seed), *each] for seed in range(options.jobs))
        jobs = [api.submit(argv) for argv in argvs]
        if any(job.wait() for job in jobs):
            raise RuntimeError("a job failed")
        busy_s, idle_s = daemons_seconds(cluster) - before[0], daemons_seconds(idle) - before[1]
        report.row("the run", time.monotonic() - began, "s")
        time.sleep(1)  # the last lines are on their way up
        workload_s = sum(json.loads(it)["cpu_seconds"] for it in api.read("history").splitlines())
        report.row("the jobs' CPU time", workload_s, "s")
        report.row("the daemons' CPU time", busy_s, "s")
        report.row("that of an idle cluster's", idle_s, "s")
        added = 100 * (busy_s - idle_s) / workload_s
        report.row("what the jobs add to it, tracing and all", added, "%", at_most=1)
        trace = api.read("trace")
        if options.save:
            options.save.write_bytes(trace)
        report.row("the stored trace", len(trace) / 1000, "KB", at_most=300)
        report.row("Paraver's files", exported_kb(cluster, "run.prv"), "KB", at_most=300)
        report.row("Perfetto's JSON", exported_kb(cluster, "run.json"), "KB")
        report.row("the same in gzip", exported_kb(cluster, "run.json.gz"), "KB", at_most=300)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

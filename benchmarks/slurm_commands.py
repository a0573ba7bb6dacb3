"""Our sbatch and squeue beside Slurm's own, with the same script, on one node of two CPUs.

An array's time runs from the start of `sbatch` until `squeue` lists none of it, and every element
must have written its output file.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.report import Report, chosen, seconds
from harness.cluster import Cluster
from harness.many_jobs import restart_with_copies
from harness.slurm import PrivateSlurm

CPUS = 2
SCRIPT = """#!/bin/bash
#SBATCH --job-name=short
#SBATCH --time=1
#SBATCH --array=1-{count}
#SBATCH --output=out.%a
echo "element $SLURM_ARRAY_TASK_ID"
"""

Environment = Mapping[str, str] | None


def run(environment: Environment, *argv: str, **options: object) -> str:
    return subprocess.check_output(argv, env=environment, text=True, **options)


def with_our_commands(cluster: Cluster) -> dict[str, str]:
    line = cluster.uem("compat", "slurm").stdout + "printenv PATH"
    return cluster.environment | {"PATH": run(cluster.environment, "sh", "-c", line).strip()}


def array_seconds(environment: Environment, count: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        began, script = time.perf_counter(), SCRIPT.format(count=count)
        job = run(environment, "sbatch", "--parsable", input=script, cwd=directory).strip()
        while len(os.listdir(directory)) < count or run(environment, "squeue", "-h", "-j", job):
            time.sleep(0.05)
        taken_s = time.perf_counter() - began
        for index in range(1, count + 1):
            if Path(directory, f"out.{index}").read_text() != f"element {index}\n":
                raise RuntimeError(f"element {index} did not write its output")
    return taken_s


def array(report: Report, options: argparse.Namespace) -> None:
    count = options.elements
    with Cluster(f"name=n1 cpus={CPUS}", mount=False) as cluster:
        ours_s = array_seconds(with_our_commands(cluster), count)
    with PrivateSlurm(1, CPUS) as slurm, slurm.inside():
        peer = "Slurm", count / array_seconds(None, count)
    report.row(f"an array of {count:,} elements", count / ours_s, "/s", peer=peer, at_least=5)


def squeue(report: Report, options: argparse.Namespace) -> None:
    """The jobs are copies of one that sbatch made, and wait for a CPU."""
    with Cluster("name=n1 cpus=1", mount=False) as cluster:
        environment = with_our_commands(cluster)
        submit = "sbatch", "-o", os.devnull, "-t", "60", "--wrap", "exec sleep 3600"
        run(environment, *submit)
        cluster.await_info("proc/root.1", state="running")
        report.row("sbatch", seconds(lambda: run(environment, *submit)), "s")
        restart_with_copies(cluster, "root", options.jobs - 1, kinds=1)
        if (listed := run(environment, "squeue", "-h").count("\n")) != options.jobs:
            raise RuntimeError(f"squeue lists {listed} jobs")
        times = [seconds(lambda: run(environment, "squeue")) for _ in range(3)]
    report.row(f"squeue with {options.jobs:,} jobs", statistics.median(times), "s", at_most=1)


CASES = {"array": array, "squeue": squeue}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.slurm_commands", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--elements", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=10_000)
    options = parser.parse_args()
    cases, report = chosen(parser, options.cases, CASES), Report("Slurm's commands")
    for case in cases:
        case(report, options)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

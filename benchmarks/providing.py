"""Short tasks on a real Slurm: through `uem up --slurm`, and as a job array.

Both are submitted by a user without root, to one private Slurm with one node of two CPUs. Our
clock starts with no node and no allocation, and runs around the whole of `uem map`.
"""

import argparse
import os
import statistics
import sys
import time

from benchmarks.report import Report, seconds
from harness.slurm import PrivateSlurm
from harness.unprivileged_cluster import UnprivilegedCluster

SLOTS = 2
TRUE = "/bin/true"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.providing", description=__doc__)
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--array", type=int, help="a shorter array, whose time is scaled up")
    parser.add_argument("--rounds", type=int, default=3, help="of ours, after one to warm up")
    options = parser.parse_args()
    count, in_array = options.tasks, options.array or options.tasks
    report = Report(f"{count:,} x {TRUE} on Slurm, {SLOTS} slots")
    with PrivateSlurm(1, SLOTS) as slurm:
        rounds = [through_uemfs(slurm, count) for _ in range(1 + options.rounds)][1:]
        first_s = through_uemfs(slurm, 1)[0]
        with UnprivilegedCluster(slurm.as_user()) as user:  # never up: it only runs commands
            array_s = seconds(lambda: as_array(user, in_array)) * count / in_array
    mapped_s, whole_s = map(statistics.median, zip(*rounds, strict=True))
    peer = "job array" + f" of {in_array:,}" * (in_array != count), count / array_s
    report.row("from no node, allocation included", count / mapped_s, "/s", peer=peer, at_least=25)
    report.row("with uem up and uem down as well", count / whole_s, "/s", peer=peer)
    report.row("one task from no node", first_s, "s")
    return report.status


def through_uemfs(slurm: PrivateSlurm, count: int) -> tuple[float, float]:
    """The time of the tasks, and that with the registry's start and end."""
    tasks = f"{TRUE}\n" * count
    with UnprivilegedCluster(slurm.as_user(), "--slurm") as site:
        up_s = seconds(site.up)
        mapped_s = seconds(lambda: site.uem("map", "--on=cpus=all", input=tasks, timeout_s=None))
        down_s = seconds(site.down)
    if slurm.run("squeue", "-h"):
        raise RuntimeError("an allocation is left in Slurm's queue")
    return mapped_s, up_s + mapped_s + down_s


def as_array(user: UnprivilegedCluster, count: int) -> None:
    """Its end is found with squeue, since `sbatch --wait` backs off for many seconds."""
    options = "--parsable", "-o", os.devnull, f"--array=1-{count}"
    job = user.run("sbatch", *options, "--wrap", f"exec {TRUE}").stdout.strip()
    while user.run("squeue", "-ho%i", "-j", job).stdout:
        time.sleep(0.5)
    if user.run("squeue", "-ho%i", "-j", job, "-tF,NF,CA,TO,OOM").stdout:
        raise RuntimeError("a job of the array failed")


if __name__ == "__main__":
    sys.exit(main())

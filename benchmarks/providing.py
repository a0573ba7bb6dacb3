"""Short tasks on a real Slurm: through `uem up --slurm`, and as a job array.

Both are submitted by a user without root, to one private Slurm with one node of two CPUs. Our
clock starts with no node and no allocation, and runs around the whole of `uem map`.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.report import Report, seconds
from harness import unprivileged
from harness.cluster import UEM, LocalCluster
from harness.slurm import PrivateSlurm

SLOTS = 2
TRUE = "/bin/true"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.providing", description=__doc__)
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--array", type=int, help="a shorter array, whose time is scaled up")
    parser.add_argument("--rounds", type=int, default=3, help="of ours, after one to warm up")
    options = parser.parse_args()
    count, in_array = options.tasks, options.array or options.tasks
    with LocalCluster(mount=False):  # which compiles the package, as pip would have
        pass
    report = Report(f"{count:,} x {TRUE} on Slurm, {SLOTS} slots")
    with PrivateSlurm(1, SLOTS) as slurm:
        user = User(slurm)
        rounds = [through_uemfs(user, count) for _ in range(1 + options.rounds)][1:]
        first_s = through_uemfs(user, 1)[0]
        array_s = seconds(lambda: as_array(user, in_array)) * count / in_array
    mapped_s, whole_s = map(statistics.median, zip(*rounds, strict=True))
    peer = "job array" + f" of {in_array:,}" * (in_array != count), count / array_s
    report.row("from no node, allocation included", count / mapped_s, "/s", peer=peer, at_least=25)
    report.row("with uem up and uem down as well", count / whole_s, "/s", peer=peer)
    report.row("one task from no node", first_s, "s")
    return report.status


class User:
    def __init__(self, slurm: PrivateSlurm) -> None:
        self._prefix = slurm.as_user()

    def run(self, *argv: str, text: str = "") -> str:
        variables = {"PATH": os.environ["PATH"], "HOME": "/tmp"}
        command = [*self._prefix, *argv]
        done = subprocess.run(command, input=text, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed: {done.stderr}")
        return done.stdout


def through_uemfs(user: User, count: int) -> tuple[float, float]:
    """The time of the tasks, and that with the registry's start and end."""
    directory = tempfile.mkdtemp(prefix="uem-", dir="/tmp")
    shutil.chown(directory, unprivileged.USER)
    uem = UEM, f"--addr={directory}/root/socket"
    try:
        up_s = seconds(lambda: user.run(UEM, "up", "--no-mount", "--dir", directory, "--slurm"))
        tasks = f"{TRUE}\n" * count
        mapped_s = seconds(lambda: user.run(*uem, "map", "--on=cpus=all", text=tasks))
    finally:
        down_s = seconds(lambda: user.run(UEM, "down", "--dir", directory))
        shutil.rmtree(directory)
    if user.run("squeue", "-h"):
        raise RuntimeError("an allocation is left in Slurm's queue")
    return mapped_s, up_s + mapped_s + down_s


def as_array(user: User, count: int) -> None:
    """Its end is found with squeue, since `sbatch --wait` backs off for many seconds."""
    options = "--parsable", "-o", os.devnull, f"--array=1-{count}"
    job = user.run("sbatch", *options, "--wrap", f"exec {TRUE}").strip()
    while user.run("squeue", "-ho%i", "-j", job):
        time.sleep(0.5)
    if user.run("squeue", "-ho%i", "-j", job, "-tF,NF,CA,TO,OOM"):
        raise RuntimeError("a job of the array failed")


if __name__ == "__main__":
    sys.exit(main())

"""One `true` job, from clone to exit status, beside `srun true`; a cluster's start; idle daemons.

Both clusters have four nodes and are up at once, and the ways of launching take turns.
"""

import argparse
import statistics
import subprocess
import sys
import time
from subprocess import DEVNULL

from benchmarks.cpu import cpu_seconds
from benchmarks.report import Report, medians, seconds
from harness.cluster import UEM, Cluster
from harness.slurm import PrivateSlurm

NODES = 4
SETTLE_S = 5  # Zeroconf repeats itself for a while after a start

SESSION = 'id=$(cat clone); echo exec true > $id/ctl; exit "$(cat $id/wait)"'


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch", description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="jobs of each kind")
    parser.add_argument("--starts", type=int, default=5, help="starts of a cluster")
    parser.add_argument("--idle", type=float, default=30, help="seconds to watch idle daemons")
    options = parser.parse_args()
    report = Report(f"Launching, on {NODES} nodes")
    with Cluster(nodes=NODES) as cluster:
        with PrivateSlurm(NODES) as slurm:
            one_job(report, cluster, slurm, options.rounds)
        idle(report, cluster, options.idle)
    start_s = statistics.median(time_to_start() for _ in range(options.starts))
    report.row("uem up, until all have joined and mounted", start_s, "s", at_most=4)
    return report.status


def one_job(report: Report, cluster: Cluster, slurm: PrivateSlurm, rounds: int) -> None:
    def program(*argv: str, **options: object) -> float:
        quiet = {"stdin": DEVNULL, "check": True}
        return seconds(lambda: subprocess.run(argv, **quiet, **options))

    def srun() -> float:
        with slurm.inside():
            return program("srun", "-Q", "-n1", "true")

    def call() -> None:
        if status := api.run(["true"]).exit:
            raise RuntimeError(f"true exited with {status}")

    env, root = cluster.environment, cluster.root
    with cluster.connect() as api:
        ours = {
            "one job, through the Python API": (lambda: seconds(call), 0.5),
            "one job, by a shell on the mount": (
                lambda: program("sh", "-ec", SESSION, env=env, cwd=root),
                1,
            ),
            "one job, by uem run": (lambda: program(UEM, "run", "true", env=env), 3),
        }
        times = medians({"srun": srun} | {name: way for name, (way, _) in ours.items()}, rounds)
    for name, (_, target) in ours.items():
        report.row(name, times[name], "s", peer=("srun", times["srun"]), at_most=target)


def idle(report: Report, cluster: Cluster, window_s: float) -> None:
    """The worst of each kind, after it has served jobs."""
    time.sleep(SETTLE_S)
    daemons = cluster.daemons()
    before = {name: cpu_seconds(daemon) for name, daemon in daemons.items()}
    elapsed_s = seconds(lambda: time.sleep(window_s))
    used_s = {name: cpu_seconds(daemon) - before[name] for name, daemon in daemons.items()}
    for kind, names in (("registry", ["root"]), ("node", daemons.keys() - {"root"})):
        resident = max(daemons[name].memory_info().rss for name in names)
        report.row(f"idle {kind}, resident memory", resident / 1e6, "MB", at_most=60)
        share = max(used_s[name] for name in names) / elapsed_s
        report.row(f"idle {kind}, share of a CPU", 100 * share, "%", at_most=0.5)
    helpers = [child for daemon in daemons.values() for child in daemon.children(recursive=True)]
    resident = max((helper.memory_info().rss for helper in helpers), default=0)
    report.row("the process that a node forks jobs from", resident / 1e6, "MB")


def time_to_start() -> float:
    """In a new directory, so making the certificates is included."""
    began = time.perf_counter()
    with Cluster(nodes=NODES) as cluster:
        elapsed_s = time.perf_counter() - began
        if not (cluster.root / "info").exists():
            raise RuntimeError("the mount does not answer")
    return elapsed_s


if __name__ == "__main__":
    sys.exit(main())

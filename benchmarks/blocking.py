"""What clients that are blocked on the mount cost, and how it answers others meanwhile."""

import argparse
import errno
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL

import uemfs
from benchmarks.cpu import own_seconds
from benchmarks.report import Report, chosen, medians, seconds
from harness.cluster import Cluster
from harness.waiting import eventually
from uemfs.daemon.local.processes import mounts_of
from uemfs.mount.handler import MAX_BLOCKED_CALLS

SETTLE_S = 3  # a daemon that has been busy collects its garbage


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blocking", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--clients", type=int, default=1000, help="that wait for a node")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=5, help="to watch the CPU time")
    options = parser.parse_args()
    cases = chosen(parser, options.cases, CASES)
    report = Report("Blocked clients of the mount")
    with Cluster("cpus=1") as cluster, cluster.connect() as api:
        for case in cases:
            with api.allocate() as job:
                job.exec("sleep", "1d")  # it keeps the only CPU, and prints nothing
                case(report, cluster, job, options)
                await_blocked(cluster, 0)
    return report.status


def await_blocked(cluster: Cluster, count: int) -> None:
    eventually(lambda: cluster.read("blocked").count("\n"), lambda seen: seen == count)


def reading_info(cluster: Cluster, rounds: int) -> float:
    read = (cluster.root / "info").read_bytes
    return medians({"info": lambda: seconds(read)}, rounds, pause_s=0.005)["info"]


def interrupt(
    report: Report, cluster: Cluster, job: uemfs.Job, options: argparse.Namespace
) -> None:
    def ctrl_c(path: str) -> float:
        await_blocked(cluster, 0)
        with subprocess.Popen(["cat", path], cwd=cluster.root, stdout=DEVNULL) as cat:
            try:
                await_blocked(cluster, 1)
                return seconds(lambda: (cat.send_signal(signal.SIGINT), cat.wait()))
            finally:
                cat.kill()

    paths = *(f"{job.id}/{name}" for name in ("stdout", "wait", "events")), "wait/clone"
    slowest = max(ctrl_c(path) for path in paths for _ in range(options.rounds))
    report.row("Ctrl-C of a blocked cat, at worst", slowest, "s", at_most=0.25)


def waiting(report: Report, cluster: Cluster, _: uemfs.Job, options: argparse.Namespace) -> None:
    """The share is that of the mount and the daemons together."""
    count, processes = options.clients, [*mounts_of(cluster.directory), *cluster.daemons().values()]

    def share() -> float:
        time.sleep(SETTLE_S)
        before = sum(map(own_seconds, processes))
        elapsed_s = seconds(lambda: time.sleep(options.seconds))
        return 100 * (sum(map(own_seconds, processes)) - before) / elapsed_s

    idle, alone_s = share(), reading_info(cluster, options.rounds)
    script = f"for n in $(seq {count}); do cat wait/clone & done; wait"
    with subprocess.Popen(["sh", "-c", script], cwd=cluster.root, process_group=0) as shell:
        try:
            await_blocked(cluster, count)
            name = f"share of a CPU, with {count:,} in wait/clone"
            report.row(name, share(), "%", at_most=2)
            report.row("  with none", idle, "%")
            peer = "with none", alone_s
            report.row(
                "reading info meanwhile", reading_info(cluster, options.rounds), "s", peer=peer
            )
            os.killpg(shell.pid, signal.SIGSTOP)
            report.row("share of a CPU, once all are sent SIGSTOP", share(), "%")
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


def limit(report: Report, cluster: Cluster, job: uemfs.Job, options: argparse.Namespace) -> None:
    alone_s, path = reading_info(cluster, options.rounds), cluster.root / job.id / "stdout"
    with open(path, "rb", buffering=0) as file, ThreadPoolExecutor(MAX_BLOCKED_CALLS) as readers:
        try:
            for _ in range(MAX_BLOCKED_CALLS):
                readers.submit(os.pread, file.fileno(), 1, 0)
            await_blocked(cluster, MAX_BLOCKED_CALLS)
            name = f"reading info, with {MAX_BLOCKED_CALLS:,} calls blocked"
            report.row(
                name, reading_info(cluster, options.rounds), "s", peer=("with none", alone_s)
            )
            report.row("one more is refused after", seconds(lambda: refused(path.read_bytes)), "s")
        finally:
            job.kill()


def refused(call: Callable[[], object]) -> None:
    try:
        call()
    except OSError as error:
        if error.errno == errno.EDQUOT:
            return
        raise
    raise RuntimeError("a call past the limit was not refused")


CASES = {it.__name__: it for it in (interrupt, waiting, limit)}

if __name__ == "__main__":
    sys.exit(main())

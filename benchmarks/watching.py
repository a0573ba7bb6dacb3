"""What `uem top` costs, with 10 jobs and with 28,000, beside one `uem ps` of the same jobs."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

from benchmarks.report import Report, seconds
from harness.cluster import UEM, Cluster
from harness.tmux import Tmux
from uemfs.client.session import Session

NODES = 4
FEW = 10
WATCH_S = 10.0


def submit(cluster: Cluster, count: int) -> None:
    session = Session(cluster.socket())
    clone, command = "queue/cpus=all/time=2h/clone", b"exec sleep 3600\n"
    with closing(session), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.write_file(clone, command), range(count)))


def await_text(terminal: Tmux, text: str) -> None:
    deadline = time.monotonic() + 60
    while text not in (screen := terminal.screen()):
        assert time.monotonic() < deadline, screen
        time.sleep(0.02)


def cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(report: Report, cluster: Cluster, jobs: int, show: bool) -> None:
    servers = list(cluster.daemons().values())
    ps = [UEM, "ps"]
    ps_s = seconds(lambda: subprocess.run(ps, env=cluster.environment, capture_output=True))
    began = time.perf_counter()
    with Tmux([UEM, "top"], cluster.environment) as terminal:
        await_text(terminal, "waiting for resources")
        name, full_s = f"{jobs:,} jobs:", time.perf_counter() - began
        report.row(f"{name} until the screen is full", full_s, "s", peer=("uem ps", ps_s))
        await_text(terminal, f"{jobs - NODES:,} waiting")
        terminal.press("Tab")
        pressed = time.perf_counter()
        terminal.press("End")
        await_text(terminal, f".{jobs} ")
        if jobs > FEW:  # whose last is in sight already
            report.row(f"{name} to the end of the queue", time.perf_counter() - pressed, "s")
        top = psutil.Process(int(terminal.fact("pane_pid"))).children()
        before = cpu_s(servers), cpu_s(top)
        time.sleep(WATCH_S)
        for who, processes, earlier in zip(
            ("servers", "uem top"), (servers, top), before, strict=True
        ):
            report.row(f"{name} CPU of {who}", 100 * (cpu_s(processes) - earlier) / WATCH_S, "%")
        report.row(f"{name} memory of uem top", top[0].memory_info().rss / 1e6, "MB")
        if show:
            print(terminal.screen())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=28_000)
    parser.add_argument("--show", action="store_true", help="print the screen too")
    options = parser.parse_args()
    report, submitted = Report("uem top"), 0
    with Cluster(nodes=NODES, mount=False) as cluster:
        for jobs in FEW, options.jobs:
            submit(cluster, jobs - submitted)
            submitted = jobs
            measure(report, cluster, jobs, options.show)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

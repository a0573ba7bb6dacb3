"""Short tasks, spot tasks and Python calls, each beside its peers.

Our clock runs from opening `clone` until `wait` answers, with all output and results kept.
"""

import argparse
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import uemfs
from benchmarks.peers import launchers
from benchmarks.peers.launchers import HYPERQUEUE, TRUE, Launch
from benchmarks.report import Report, chosen, medians, seconds
from harness.cluster import Cluster
from harness.waiting import eventually
from uemfs.client.executor import same_host

SLOTS = 2

# Each with the share of the tasks that it is given, since the slow ones would take minutes.
PEERS = {
    "xargs": (launchers.xargs, 1),
    HYPERQUEUE: (launchers.hyperqueue, 1 / 4),
    "Dask": (launchers.dask, 1 / 10),
    "GNU parallel": (launchers.parallel, 1 / 10),
    "Slurm steps": (launchers.slurm_steps, 1 / 100),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    parser.add_argument("--scale", type=float, default=1, help="of the numbers of tasks")
    options = parser.parse_args()
    cases = chosen(parser, options.cases, CASES)
    report = Report(f"Tasks, on {SLOTS} slots unless stated")
    for case in cases:
        case(report, options.rounds, lambda count: max(int(count * options.scale), 1))
    return report.status


Scaled = Callable[[float], int]


def run_list(api: uemfs.Cluster, terms: str, argv: Sequence[str], count: int) -> float:
    text = f"{shlex.join(argv)}\n".encode() * count
    began = time.perf_counter()
    with api.allocate(terms) as job:
        job.run_tasks(text)
        status, elapsed_s = job.wait(), time.perf_counter() - began
        results = sum(chunk.count(b"\n") for chunk in job.stream("results"))
        if status or results != count:
            raise RuntimeError(f"status {status}, with {results} results of {count}")
    return elapsed_s


@contextmanager
def task_list(slots: int) -> Iterator[Launch]:
    with Cluster(f"cpus={slots}", mount=False) as cluster, cluster.connect() as api:
        yield partial(run_list, api, "cpus=all")


def rate(launch: Launch, count: int) -> Callable[[], float]:
    return lambda: count / launch(TRUE, count)


def floor(report: Report, rounds: int, scaled: Scaled) -> None:
    count = scaled(20_000)
    with task_list(SLOTS) as ours, launchers.floor(SLOTS) as theirs:
        rates = medians({"ours": rate(ours, count), "C": rate(theirs, count)}, rounds)
    peer = "C posix_spawn", rates["C"]
    report.row(f"{count:,} x /bin/true", rates["ours"], "/s", peer=peer, at_least=0.85)


def peers(report: Report, rounds: int, scaled: Scaled) -> None:
    """One peer is up at a time, so that none pays for another's daemons."""
    count = scaled(20_000)
    with task_list(SLOTS) as ours:
        ours(TRUE, scaled(1000))
        our_rate = statistics.median(rate(ours, count)() for _ in range(rounds))
    for name, (launcher, share) in PEERS.items():
        with launcher(SLOTS) as theirs:
            theirs(TRUE, 2 * SLOTS)
            trial = rate(theirs, scaled(20_000 * share))
            peer = name, statistics.median(trial() for _ in range(rounds))
        report.row(f"{count:,} x /bin/true", our_rate, "/s", peer=peer, at_least=1)


def sleeps(report: Report, rounds: int, scaled: Scaled) -> None:
    slots, waves = 64, scaled(10)

    def overhead(launch: Launch) -> float:
        return 100 * (launch(["/bin/sleep", "1"], slots * waves) / waves - 1)

    with task_list(slots) as ours, launchers.hyperqueue(slots) as theirs:
        lost = medians({"ours": partial(overhead, ours), "hq": partial(overhead, theirs)}, rounds)
    name, peer = f"overhead, {slots * waves} x sleep 1 on {slots} slots", HYPERQUEUE
    report.row(name, lost["ours"], "%", peer=(peer, lost["hq"]), at_most=1)


def million(report: Report, rounds: int, scaled: Scaled) -> None:
    """The short list runs before and after the long one, against drift in the machine's speed."""
    few, many = scaled(100_000), scaled(1_000_000)
    with Cluster(f"cpus={SLOTS}", mount=False) as cluster, cluster.connect() as api:
        before, long, after = (run_list(api, "cpus=all", TRUE, it) for it in (few, many, few))
        peak = max(peak_memory(daemon.pid) for daemon in cluster.daemons().values())
    peer = f"with {few:,}", 2 * few / (before + after)
    report.row(f"{many:,} x /bin/true", many / long, "/s", peer=peer, at_least=1)
    report.row("peak memory of the largest daemon", peak / 1e6, "MB", at_most=150)


def peak_memory(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def spot(report: Report, rounds: int, scaled: Scaled) -> None:
    nodes, slots = 4, 16

    def preempt() -> float:
        while filler.info().get("tasks_running") != str(nodes * slots):
            time.sleep(0.05)
        time.sleep(0.5)  # for all that is counted as running to have started
        return seconds(lambda: api.run(TRUE, on="cpus=all"))

    with (
        Cluster(*[f"cpus={slots}"] * nodes, mount=False) as cluster,
        cluster.connect() as api,
        api.allocate(f"spot/cpus=all/num={nodes}") as filler,
    ):
        filler.run_tasks(b"sleep 600\n" * 1000)
        worst_s = max(preempt() for _ in range(3 * rounds))
    report.row(f"a whole job past {nodes * slots} spot tasks, at worst", worst_s, "s", at_most=1)


def nothing(_: object) -> None:
    pass


def call(report: Report, rounds: int, scaled: Scaled) -> None:
    """Workers on other hosts are stood in for by local ones whose sockets are not used."""

    def one_call(pool: Executor) -> float:
        return statistics.median(
            seconds(lambda: pool.submit(abs, -1).result()) for _ in range(scaled(100))
        )

    with ExitStack() as stack:
        theirs = stack.enter_context(ProcessPoolExecutor(SLOTS))
        one_call(theirs)  # it forks, which is best done before there are threads
        cluster = stack.enter_context(Cluster(f"cpus={2 * SLOTS}", mount=False))
        start = partial(uemfs.Executor, f"cpus={SLOTS}", addr=cluster.socket())
        with mock.patch.object(same_host, "connect", return_value=None) as refused:
            distant = stack.enter_context(start())
            eventually(lambda: refused.call_count == SLOTS)
        pools = {"near": stack.enter_context(start()), "distant": distant, "theirs": theirs}
        trials = {name: partial(one_call, it) for name, it in pools.items()}
        times = medians(trials, 3 * rounds, pause_s=0.02)
    peer = "ProcessPoolExecutor", times["theirs"]
    report.row("one call, to a worker on this host", times["near"], "s", peer=peer, at_most=2)
    report.row("one call, through the daemons", times["distant"], "s", peer=peer, at_most=2)


def executor(report: Report, rounds: int, scaled: Scaled) -> None:
    count = scaled(5000)
    with (
        Cluster(f"cpus={SLOTS}", mount=False) as cluster,
        uemfs.Executor("cpus=all", addr=cluster.socket()) as pool,
        launchers.dask_client(SLOTS) as dask,
    ):
        ways = {
            "ours": lambda: list(pool.map(nothing, range(count))),
            "Dask": lambda: dask.gather(dask.map(nothing, range(count), pure=False)),
        }
        times = medians({name: partial(seconds, way) for name, way in ways.items()}, rounds)
    peer = "Dask", count / times["Dask"]
    report.row("empty calls by uemfs.Executor", count / times["ours"], "/s", peer=peer, at_least=1)


CASES = {it.__name__: it for it in (floor, peers, sleeps, spot, call, executor, million)}

if __name__ == "__main__":
    sys.exit(main())

"""Whole jobs on one node of two CPUs: the time of one, and how many finish in a second.

Each is submitted as its own job, and its output and result are kept. The peers discard output.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uemfs
from benchmarks import cpu
from benchmarks.peers import launchers
from benchmarks.peers.launchers import HYPERQUEUE, TRUE
from benchmarks.report import Report, chosen, medians, seconds
from harness.cluster import Cluster

CPUS = 2
# Both in HyperQueue's favour. A job within 50 ms of the last takes it ten times as long, and any
# batch takes it 0.4 s more than its rate explains.
PAUSE_S = 0.15
BATCH = 3000

Trial = Callable[[], float]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--single", type=int, default=50, help="jobs that run one at a time")
    parser.add_argument("--jobs", type=int, default=BATCH, help="in a round")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    parser.add_argument("--cpu", action="store_true", help="also count each process's CPU time")
    options = parser.parse_args()
    cases = chosen(parser, options.cases, CASES)
    report = Report(f"Whole jobs, on one node of {CPUS} CPUs")
    with Cluster(f"name=node cpus={CPUS}", mount=False) as cluster, cluster.connect() as api:
        for _ in range(10):
            run_one(api)
        for case in cases:
            case(report, cluster, api, options)
    return report.status


def run_one(api: uemfs.Cluster) -> None:
    if status := api.run(TRUE).exit:
        raise RuntimeError(f"true exited with {status}")


def queue_all(api: uemfs.Cluster, count: int) -> None:
    queued = [api.submit(TRUE) for _ in range(count)]
    if any(job.wait() for job in queued):
        raise RuntimeError("a job failed")


def one(report: Report, cluster: Cluster, api: uemfs.Cluster, options: argparse.Namespace) -> None:
    """HyperQueue has to be polled, which both delays and disturbs it, so its best period counts."""
    with (
        launchers.hyperqueue_host(CPUS) as hq,
        costs(report, cluster, partial(run_one, api), 1, options.cpu) as ours,
    ):
        theirs = {f"{it} s": partial(hq, TRUE, 1, 1, it) for it in (0.0001, 0.0005)}
        times = medians({"ours": ours} | theirs, options.single, pause_s=PAUSE_S)
        figure, peer = times.pop("ours"), (HYPERQUEUE, min(times.values()))
        report.row("one job, through the Python API", figure, "s", peer=peer, at_most=1.5)


def rate(report: Report, cluster: Cluster, api: uemfs.Cluster, options: argparse.Namespace) -> None:
    count = options.jobs
    with (
        launchers.hyperqueue_host(CPUS) as hq,
        costs(report, cluster, partial(queue_all, api, count), count, options.cpu) as ours,
    ):
        times = medians({"ours": ours, "hq": partial(hq, TRUE, count, 1, 0.005)}, options.rounds)
        peer = HYPERQUEUE, count / times["hq"]
        report.row(f"{count:,} whole jobs", count / times["ours"], "/s", peer=peer, at_least=1)


def slurm(report: Report, _: Cluster, api: uemfs.Cluster, options: argparse.Namespace) -> None:
    count, fewer = options.jobs, max(options.jobs // 10, 1)
    with launchers.slurm_array(CPUS) as array:
        ours = partial(seconds, partial(queue_all, api, count))
        times = medians({"ours": ours, "array": partial(array, TRUE, fewer)}, options.rounds)
    peer = "Slurm job array", fewer / times["array"]
    report.row(f"{count:,} whole jobs", count / times["ours"], "/s", peer=peer, at_least=4)


@contextmanager
def costs(
    report: Report, cluster: Cluster, action: Callable[[], None], jobs: int, wanted: bool
) -> Iterator[Trial]:
    """A trial that times the action. If `wanted`, rows at the end say where the CPU time went."""
    if not wanted:
        yield partial(seconds, action)
        return
    home, node = (cluster.daemons()[name] for name in ("root", "node"))
    used = Counter[str]()

    def trial() -> float:
        used["client"] -= time.process_time()
        elapsed_s = seconds(action)
        used["client"] += time.process_time()
        used["jobs"] += jobs
        return elapsed_s

    # These are read only twice, so they include the clean-up that follows a job's end.
    with cpu.counting(node.children(recursive=True)) as shepherds:
        clocks = {"home": partial(cpu.own_seconds, home), "node": partial(cpu.own_seconds, node)}
        clocks["shepherds and programs"] = shepherds
        used.subtract({name: clock() for name, clock in clocks.items()})
        yield trial
        used.update({name: clock() for name, clock in clocks.items()})
    count = used.pop("jobs")
    for name in ("client", *clocks):
        report.row(f"  CPU time for a job: {name}", used[name] / count, "s")


CASES = {it.__name__: it for it in (one, rate, slurm)}

if __name__ == "__main__":
    sys.exit(main())

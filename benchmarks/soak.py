"""Many jobs through one cluster: do the daemons' memory and open descriptors stay level?"""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

import uemfs
from benchmarks.report import Report
from harness.cluster import Cluster
from uemfs.daemon.local.processes import wait_until

ROUNDS = 10
WARM_ROUNDS = 2  # in which caches and bounded buffers fill
USERS = 8
RETENTION_S = 5
SETTLE_S = 60
HOMES = ("root", "n1")


class Usage(NamedTuple):
    megabytes: float
    descriptors: int


def one_job(cluster: Cluster, apis: dict[str, uemfs.Cluster], number: int) -> None:
    """Most are held and released; others are left to be collected, killed, or cannot start."""
    draw, word = random.Random(number), f"{number}\n".encode()
    home = draw.choice(HOMES)
    api = apis[home]
    match draw.choices(
        ("run", "queue", "group", "kill", "missing", "connect"), (40, 40, 5, 5, 5, 5)
    ):
        case ["run"]:
            _expect(api.run(["cat"], input=word), (0, word, b""))
        case ["queue"]:
            job = api.submit(["echo", str(number)], name=f"job{number}")
            _expect((job.stdout(), job.wait()), (word, 0))
        case ["group"]:
            _expect(api.run(["echo", str(number)], on="num=2"), (0, word * 2, b""))
        case ["kill"]:
            job = api.submit(["sleep", "1d"], on=f"time={1000 + number}s")
            job.kill()
            _expect(job.wait(), 143)
        case ["missing"]:
            _expect(api.submit([f"/missing/{number}"]).wait(), 127)
        case ["connect"]:
            with cluster.connect(home) as own:
                _expect(own.run(["true"]), (0, b"", b""))


def _expect(seen: object, wanted: object) -> None:
    if seen != wanted:
        raise RuntimeError(f"a job gave {seen!r}, not {wanted!r}")


def usage(daemon: psutil.Process) -> Usage:
    """With its children, such as a node's zygote."""
    family = [daemon, *daemon.children()]
    return Usage(
        sum(it.memory_info().rss for it in family) / 1e6, sum(it.num_fds() for it in family)
    )


def files_of_jobs(cluster: Cluster) -> int:
    patterns = ("*/state/members/*.*", "*/state/members/sockets/*", "*/state/input/*")
    return sum(1 for pattern in patterns for _ in cluster.dir.glob(pattern))


def soak(cluster: Cluster, jobs: int) -> list[dict[str, Usage]]:
    """Each daemon's usage after each round."""
    daemons, samples = cluster.daemons(), []
    with cluster.connect(HOMES[0]) as first, cluster.connect(HOMES[1]) as second:
        apis = dict(zip(HOMES, (first, second), strict=True))
        for index in range(ROUNDS):
            numbers = range(jobs * index // ROUNDS, jobs * (index + 1) // ROUNDS)
            with ThreadPoolExecutor(USERS) as pool:
                list(pool.map(lambda number: one_job(cluster, apis, number), numbers))
            wait_until(lambda: not files_of_jobs(cluster), SETTLE_S)
            samples.append({name: usage(daemons[name]) for name in sorted(daemons)})
            seen = (f"{name} {mb:.1f} MB {fds} fds" for name, (mb, fds) in samples[-1].items())
            print(f"after {numbers.stop:,}: {', '.join(seen)}", file=sys.stderr, flush=True)
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    jobs, began = parser.parse_args().jobs, time.monotonic()
    report = Report(f"{jobs:,} jobs")
    settings = {"retention": f"{RETENTION_S}s"}
    with Cluster("cpus=4", "cpus=4", settings=settings, mount=False) as cluster:
        samples = soak(cluster, jobs)
        left = files_of_jobs(cluster)
    earlier = f"at {jobs * WARM_ROUNDS // ROUNDS:,} jobs"
    for name, last in samples[-1].items():
        warm = samples[WARM_ROUNDS - 1][name]
        report.row(f"memory of {name}", last[0], "MB", peer=(earlier, warm[0]), at_most=1.1)
        report.row(f"descriptors of {name}", last[1], "", peer=(earlier, warm[1]), at_most=1.1)
    report.row("files of jobs left", left, "", at_most=0)
    report.row("time", time.monotonic() - began, "s")
    return report.status


if __name__ == "__main__":
    sys.exit(main())

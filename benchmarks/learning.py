"""`learn` beside `pack`, for real, on two Linux nodes: one with huge pages and one without.

`zstd -19` clears large tables, which huge pages make cheaper. `xz -9` on small files touches a
few bytes all over a large table, and pays for clearing each huge page that it touches.
"""

import argparse
import os
import platform
import random
import resource
import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import uemfs
from benchmarks.report import Report, shown
from harness.cluster import Cluster
from uemfs.client.text import parse_info
from uemfs.daemon.config import NOISE_INTERVAL_S
from uemfs.model import usage
from uemfs.node.shepherd.meter import Meter
from uemfs.node.systems import quanta

NODES = {"a": "linux", "b": "huge"}
PROFILE = {
    "systems.huge.os": "linux",
    "systems.huge.launcher": "env GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
}
PROGRAMS = {
    "zstd": "for i in 1 2 3 4; do zstd -19 < {data}/long > /dev/null; done",
    "xz": "for i in $(seq 24); do xz -9 < {data}/short > /dev/null; done",
}
TRAINING_RUNS = 10
JUDGED_RUNS = 20
RESAMPLES = 2000
THP = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class Run(NamedTuple):
    node: str
    seconds: float  # from opening `clone` until `wait` answers
    cpu_seconds: float


Pair = tuple[Run, Run]


def run(api: uemfs.Cluster, command: str, terms: str) -> Run:
    began = time.perf_counter()
    job = api.read(f"wait/{terms}/clone").decode().strip()
    api.write(f"proc/{job}/ctl", f"sh {command}\n")
    status, seconds = int(api.read(f"proc/{job}/wait")), time.perf_counter() - began
    if status:
        sys.exit(f"{command} failed: {api.read(f'proc/{job}/stderr')!r}")
    info = parse_info(api.read(f"proc/{job}/info"))
    return Run(info["nodes"], seconds, float(info["cpu_seconds"]))


def paired(api: uemfs.Cluster, command: str, one: str, other: str, count: int) -> list[Pair]:
    """Back to back, in a random order, so that a change in the machine's load reaches both."""
    pairs = []
    for _ in range(count):
        runs = {terms: run(api, command, terms) for terms in random.sample([one, other], 2)}
        pairs.append((runs[one], runs[other]))
    return pairs


def saved(pairs: Sequence[Pair]) -> float:
    """By the first of each pair, in percent of the second's time."""
    return 100 * (1 - sum(it.seconds for it, _ in pairs) / sum(it.seconds for _, it in pairs))


def report_saving(report: Report, name: str, *groups: Sequence[Pair]) -> None:
    def resampled() -> float:
        return saved([pair for group in groups for pair in random.choices(group, k=len(group))])

    cuts = statistics.quantiles([resampled() for _ in range(RESAMPLES)], n=40)
    pairs = [pair for group in groups for pair in group]
    report.row(name, saved(pairs), "%")
    print(f"    95% interval {shown(cuts[0], '%')} to {shown(cuts[-1], '%')}, {len(pairs)} pairs")


def cost_of_measuring() -> float:
    """CPU seconds for one member, in a process that has just been forked, as a shepherd has."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        children, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.thread_time()
        meter = Meter()
        meter.start()
        meter.add(children)
        measured = usage.Usage(*meter.read())
        usage.figures(usage.together([measured]), 1)
        os.write(writer, struct.pack("d", time.thread_time() - began))
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader, "rb") as answer:
        return struct.unpack("d", answer.read())[0]


def cost_of_a_probe() -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-I", "-S", quanta.__file__], capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def check_machine() -> None:
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split("."))) < (2, 35):
        sys.exit("this needs glibc 2.35, whose malloc can ask for huge pages")
    if not THP.exists() or "[madvise]" not in THP.read_text():
        sys.exit(f"the two nodes differ only if {THP} is madvise")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(f"this needs {' and '.join(missing)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3, help="times to learn each from nothing")
    trials = parser.parse_args().trials
    check_machine()
    report = Report("Learning where two programs run best")
    nodes = (f"name={name} os_profile={profile}" for name, profile in NODES.items())
    judged: dict[str, list[Pair]] = {name: [] for name in PROGRAMS}
    with Cluster(*nodes, settings=PROFILE, mount=False) as cluster, cluster.connect() as api:
        text = Path(argparse.__file__).read_bytes()
        (cluster.dir / "long").write_bytes(text[:20_000])
        (cluster.dir / "short").write_bytes(text[:300])
        for name, line in PROGRAMS.items():
            command = line.format(data=cluster.dir)
            pinned = paired(api, command, "name=b", "name=a", TRAINING_RUNS)  # they teach nothing
            report_saving(report, f"{name}: saved by huge pages", pinned)
            # By the median pair, which one stall of the machine cannot sway.
            better = "b" if statistics.median(saved([pair]) for pair in pinned) > 0 else "a"
            for trial in range(trials):
                learning = f"policy=learn/app={name}-{trial}"
                for _ in range(TRAINING_RUNS):
                    run(api, command, learning)
                judged[name] += paired(api, command, learning, "policy=pack", JUDGED_RUNS)
            right = statistics.fmean(learnt.node == better for learnt, _ in judged[name])
            report.row(f"{name}: learn picks {NODES[better]}", 100 * right, "%", at_least=90)
            right = statistics.fmean(packed.node == better for _, packed in judged[name])
            report.row(f"{name}: pack picks {NODES[better]}", 100 * right, "%")
            report_saving(report, f"{name}: saved against pack", judged[name])
    report_saving(report, "both: saved against pack", *judged.values())

    cost_s = statistics.median(cost_of_measuring() for _ in range(50))
    report.row("CPU time to measure a job", cost_s, "s")
    for name, pairs in judged.items():
        job_s = statistics.median(learnt.cpu_seconds for learnt, _ in pairs)
        report.row(f"    of {name}'s {shown(job_s, 's')}", 100 * cost_s / job_s, "%", at_most=1)
    share = 100 * cost_of_a_probe() / (NOISE_INTERVAL_S / 2)  # at its most frequent
    report.row("the noise probe, of one idle CPU", share, "%", at_most=1)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

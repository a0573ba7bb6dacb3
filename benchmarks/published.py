"""The published experiment on node-based scheduling, with declared CPUs and sleeping tasks.

Every slot gets the same seconds of work, cut into tasks of one length. Overhead is the time
from the first start to the last end that is beyond that work. A task list is set beside a bare
loop in C for each node, and beside one job for each slot that loops over its share.

Each run is saved as it ends, so runs may be made one at a time; the table and the plots cover
all that the output directory holds.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.launchers import floor_program
from benchmarks.report import Report
from harness.cluster import Cluster

NODES = {1: 8, 5: 32, 30: 32, 60: 32}  # by the seconds of a task
SLOTS = 64

Spans = list[tuple[float, float]]


class Case(NamedTuple):
    task_s: int
    nodes: int
    work_s: int

    @property
    def slots(self) -> int:
        return self.nodes * SLOTS

    @property
    def share(self) -> int:
        return self.work_s // self.task_s

    def __str__(self) -> str:
        return f"{self.task_s} s tasks, {self.nodes} x {SLOTS} slots, {self.work_s} s"


class Run(NamedTuple):
    overhead: float  # percent
    release_s: float  # from the last end until the nodes are free
    busy: list[tuple[float, float]]  # seconds from the first start, and percent of the slots


def bare(case: Case) -> tuple[Spans, float]:
    with floor_program() as program:
        sizes = map(str, (case.slots * case.share, case.nodes, SLOTS))
        output = subprocess.check_output([program, *sizes, "timed", "/bin/sleep", str(case.task_s)])
        released = time.time()
    return [tuple(map(float, line.split())) for line in output.splitlines()], released


def tasks(case: Case) -> tuple[Spans, float]:
    with (
        _cluster(case) as cluster,
        cluster.connect() as api,
        api.allocate(f"num={case.nodes}/cpus=all") as job,
    ):
        job.run_tasks(f"/bin/sleep {case.task_s}\n".encode() * (case.slots * case.share))
        status, released = job.wait(), time.time()
        if status:
            raise RuntimeError(job.info()["reason"])
        rows = [line.split() for line in b"".join(job.stream("details")).splitlines()]
    return [(float(row[2]), float(row[2]) + float(row[3])) for row in rows], released


def jobs(case: Case) -> tuple[Spans, float]:
    """Here a slot counts as busy for as long as its loop runs."""
    script = "; ".join(["date +%s.%N", *[f"/bin/sleep {case.task_s}"] * case.share, "date +%s.%N"])
    with _cluster(case) as cluster, cluster.connect() as api:
        queued = [api.submit(["sh", "-ec", script]) for _ in range(case.slots)]
        if any(job.wait() for job in queued):
            raise RuntimeError("a job failed")
        released = time.time()
        return [tuple(map(float, job.stdout().split())) for job in queued], released


def _cluster(case: Case) -> Cluster:
    return Cluster(*[f"cpus={SLOTS}"] * case.nodes, mount=False)


WAYS: dict[str, Callable[[Case], tuple[Spans, float]]] = {
    "bare": bare,
    "tasks": tasks,
    "jobs": jobs,
}
LABELS = {"bare": "bare C loop", "tasks": "task list", "jobs": "a job for each slot"}


def measure(case: Case, way: str) -> Run:
    spans, released = WAYS[way](case)
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    steps = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    running = accumulate(step for _, step in steps)
    busy = [(at - first, 100 * n / case.slots) for (at, _), n in zip(steps, running, strict=True)]
    thinned = [(0, 0), *busy[:: max(len(busy) // 4000, 1)], busy[-1]]
    return Run(100 * (last - first - case.work_s) / case.work_s, released - last, thinned)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("output", type=Path, help="a directory for the runs and the plots")
    parser.add_argument("--tasks", type=int, nargs="*", default=NODES, help="their seconds")
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=WAYS)
    parser.add_argument("--work", type=int, default=240, help="seconds for each slot")
    parser.add_argument("--nodes", type=int, help="instead of 32, or of 8 for 1 s tasks")
    options = parser.parse_args()
    if any(task_s < 1 or options.work % task_s for task_s in options.tasks):
        parser.error("the seconds of each task must divide --work")
    options.output.mkdir(parents=True, exist_ok=True)
    report = Report("The published experiment")
    for task_s in options.tasks:
        case = Case(task_s, options.nodes or NODES.get(task_s, 32), options.work)
        for way in options.ways:
            name = "-".join(map(str, (*case, way)))
            saved = json.dumps([case, way, measure(case, way)])
            (options.output / f"run-{name}.json").write_text(saved)
    runs: dict[Case, dict[str, Run]] = {}
    for case, way, run in sorted(json.loads(it.read_text()) for it in options.output.glob("run-*")):
        runs.setdefault(Case(*case), {})[way] = Run(*run)
    tabulate(report, runs)
    plot(runs, options.output / "published.png")
    return report.status


def tabulate(report: Report, runs: dict[Case, dict[str, Run]]) -> None:
    for case, by_way in runs.items():
        print(case)
        for way, run in by_way.items():
            report.row(f"  overhead, {LABELS[way]}", run.overhead, "%")
            report.row(f"  release, {LABELS[way]}", run.release_s, "s")
        if {"bare", "tasks"} <= by_way.keys():
            beyond = by_way["tasks"].overhead - by_way["bare"].overhead
            report.row("  task list beyond the bare loop", beyond, "points", at_most=1)


def plot(runs: dict[Case, dict[str, Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    top, bottom = figure.subfigures(2)
    bars = dict(zip(("overhead", "release_s"), top.subplots(1, 2), strict=True))
    curves = bottom.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for shift, way in enumerate(WAYS):
        made = [(n, by_way[way]) for n, by_way in enumerate(runs.values()) if way in by_way]
        style = {"color": f"C{shift}", "label": LABELS[way]}
        for field, axes in bars.items():
            places = [position + (shift - 1) / 4 for position, _ in made]
            drawn = axes.bar(places, [getattr(run, field) for _, run in made], 0.25, **style)
            axes.bar_label(drawn, fmt="%.2f", fontsize=8)
        for position, run in made:
            curves[position].step(
                *zip(*run.busy, strict=True), where="post", linewidth=0.8, **style
            )
    for axes, title in zip(bars.values(), ("overhead, %", "release of the nodes, s"), strict=True):
        axes.set_title(title)
        axes.set_xticks(range(len(runs)), [f"{it.task_s} s\n{it.nodes} nodes" for it in runs])
    for axes, case in zip(curves, runs, strict=True):
        axes.set_title(str(case), fontsize=9)
        axes.set_xlabel("seconds")
    curves[0].set_ylabel("slots busy, %")
    top.legend(*bars["overhead"].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    sys.exit(main())

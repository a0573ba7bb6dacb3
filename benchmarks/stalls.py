"""The longest turn of any daemon's event loop, and the CPU time for each job, with many jobs.

python -m benchmarks.stalls [--jobs N] [--kinds N] [--line batch|spot|inner] [all | STEP...]

Each step is made with a tenth of the jobs and then with all. A turn's length leaves out the time
for which other programs kept the daemon from a CPU.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.report import Report
from harness.cluster import INSTRUMENTS, UEM, Cluster
from harness.many_jobs import restart_with_copies
from uemfs.client.job import hold, send
from uemfs.client.session import Session
from uemfs.daemon.local.processes import is_gone

LONGEST_S = 0.25
GROWTH = 2  # that the cost of a job may have, for ten times as many
NOTICEABLE_S = 0.5  # a step that costs less says nothing about growth
QUIET_S = 0.04  # of CPU time in half a second, of which the timers take some
SUBMITTED = 500
COMMANDS = b"tag name=q\nexec true\n"
JOBS_PER_RUNNING = 500  # each that runs takes two processes on this host
DEFAULT = "submit", "ps", "pass", "stop", "kill", "release", "running"


@dataclass
class Cost:
    turn_cpu_s: float
    turn_own_s: float
    turn_wall_s: float
    cpu_s: float
    jobs: int


class Site(Cluster):
    instruments = (INSTRUMENTS / "turns.py",)

    def __init__(self, count: int, kinds: int, line: str) -> None:
        super().__init__("name=a cpus=4", "name=b cpus=1", "name=c cpus=1", mount=False)
        self.count, self.kinds, self.line = count, kinds, line
        self.costs: dict[str, Cost] = {}
        self.stopped_at: dict[str, float] = {}

    @contextmanager
    def step(self, name: str, jobs: int = 0) -> Iterator[None]:
        """It lasts until the daemons are quiet again. It is for all jobs, or for so many."""
        began, daemons = time.time(), self.daemons()
        before = _cpu_s(daemons.values())
        yield
        after = _await_quiet([*daemons.values(), *self.daemons().values()])
        turns = [(0.0, 0.0, 0.0), *self._turns_since(began, daemons | self.daemons())]
        cpu_s = sum(it - before.get(pid, 0) for pid, it in after.items())
        self.costs[name] = cost = Cost(*map(max, zip(*turns, strict=True)), cpu_s, jobs)
        print(f"  {name}: {cost}", file=sys.stderr)

    def _turns_since(self, moment: float, names: Iterable[str]) -> Iterator[tuple[float, ...]]:
        """Not those in which a daemon read its state before it served, or was stopped."""
        for name in names:
            socket = Path(self.socket(name))
            served_at = socket.stat().st_mtime - 0.01 if socket.exists() else 0
            since = max(moment, served_at, self.stopped_at.get(name, 0))
            log = self.directory.log(name).read_text()
            for began, *lengths in map(str.split, re.findall(r"^long turn (.*)$", log, re.M)):
                if float(began) >= since:
                    yield tuple(map(float, lengths))


def _cpu_s(daemons: Iterable[psutil.Process]) -> dict[int, float]:
    """One that has ended counts until it is reaped."""
    found = {}
    for daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            found[daemon.pid] = sum(daemon.cpu_times()[:2]) if daemon.is_running() else 0
    return {pid: it for pid, it in found.items() if it}


def _await_quiet(daemons: list[psutil.Process]) -> dict[int, float]:
    now = _cpu_s(daemons)
    while True:
        time.sleep(0.5)
        before, now = now, _cpu_s(daemons)
        if sum(now.values()) - sum(before.values()) < QUIET_S:
            return now


def here(site: Site, steps: set[str]) -> None:
    """The jobs wait at the root."""
    count = site.count
    with site.connect(patience_s=600) as api:
        busy = api.submit(["sleep", "1d"], on="name=a/cpus=3/time=1d")
        terms = {"batch": "cpus=4", "spot": "spot/cpus=4", "inner": f"in={busy.id}/cpus=3"}
        if site.line == "inner":
            api.submit(["sleep", "1d"], on=f"in={busy.id}/cpus=1")
        clone = f"queue/{terms[site.line]}/time=60s/clone"
        late = min(SUBMITTED, count // 2) if "submit" in steps else 0
        session = Session(site.socket(), patience_s=600)
        session.write_file(clone, COMMANDS)
        with site.step("the home restarts"):
            restart_with_copies(site, "root", count - late, site.kinds)
        if late:
            with site.step("the last few are submitted", late):
                for _ in range(late):
                    session.write_file(clone, COMMANDS)
        session.close()
        if "ls" in steps:
            with site.step("ls proc"):
                assert len(api.ls("proc")) > count
        if "ps" in steps:
            with site.step("uem ps"):
                table = subprocess.check_output([UEM, "ps"], env=site.environment)
                assert table.count(b" queued ") == count
        if "query" in steps:
            with site.step("status, jobs and why of a query; a view"):
                assert api.read("proc/query/name=q/status").count(b"\n") == count
                api.read("proc/query/jobs"), api.read("proc/query/why"), api.ls("views/user")
        if "metrics" in steps:
            with site.step("metrics"):
                assert b'uem_jobs{state="queued"} %d\n' % count in api.read("metrics")
        if "tag" in steps:
            with site.step("tag through a query"):
                api.write("proc/query/name=q/ctl", "tag seen\n")
        if "disciplines" in steps:
            with site.step("each discipline in turn"):
                for name in "fcfs", "leveling", "weighted", "coallocate", "easy":
                    api.write("policy/ctl", f"discipline {name}\n")
                    api.read("proc/root.2/status")
        if "pass" in steps:
            with site.step("a short job passes"):
                assert api.submit(["true"], on="time=10s").wait() == 0
        if "rejoin" in steps:
            with site.step("a node leaves, is forgotten and joins"):
                site.kill("c")
                _until(lambda: api.nodes("state=down"))
                api.write("ctl", "forget c\n")
                site.restart("c")
        if "stop" in steps:
            with site.step("the home stops"):
                (daemon := site.daemons()["root"]).terminate()
                _until(lambda: is_gone(daemon))
            with site.step("it starts again"):
                site.restart("root", patience_s=600)
                _until(lambda: len(api.nodes("kind=node/state=up")) == 3)
                assert busy.info()["state"] == "running"
        if steps & {"kill", "history", "release", "retention"}:
            with site.step("kill through a query"):
                api.write("proc/query/name=q/ctl", "kill\n")
                _until(lambda: not api.jobs("name=q/state=queued"))
        if "history" in steps:
            with site.step("history; info of ended jobs"):
                assert api.read("history").count(b"\n") > count
                assert len(api.jobs("name=q/state=killed")) == count
        if "release" in steps:
            with site.step("release half through a query"):
                middle = api.job(f"root.{(count - late) // 2}").info()["submitted"]
                api.write(f"proc/query/name=q/submitted=..{middle}/ctl", "release\n")
        if "retention" in steps:
            with site.step("retention of the rest"):
                config = site.directory.config("root")
                config.write_text(f'retention = "1s"\n{config.read_text()}')
                site.restart("root")
            assert not api.jobs("name=q")


def running(site: Site, steps: set[str]) -> None:
    count = max(1, site.count // JOBS_PER_RUNNING)
    config = site.directory.config("c")
    config.write_text(re.sub(r"(?m)^cpus = .*", f"cpus = {count}", config.read_text()))
    site.restart("c")
    with site.connect(patience_s=600) as api:
        _until(lambda: api.nodes(f"name=c/state=up/cpus={count}"))
        for _ in range(count):
            api.write("queue/name=c/clone", "tag name=q\nexec sleep 1d\n")
        _until(lambda: len(api.jobs("name=q/state=running")) == count)
        _await_quiet(list(site.daemons().values()))
        with site.step(f"kill of one running job for each {JOBS_PER_RUNNING}", count):
            api.write("proc/query/name=q/ctl", "kill\n")
            _until(lambda: len(api.jobs("name=q/state=killed")) == count)


def away(site: Site, steps: set[str]) -> None:
    """The jobs are at a node, waiting `after=` one job."""
    count = site.count
    os.mkfifo(site.directory.path / "gate")
    with site.connect(patience_s=600) as api:
        api.submit(["sleep", "1d"], on="name=a/cpus=3/time=1d")
        first = api.submit(["cat", site.directory.path / "gate"], on="name=c")
        session = Session(site.socket("b"))
        with hold(session, "queue", f"after={first.id}/cpus=4/time=60s") as job:
            job._preamble = b""  # no environment, as for the others
            send(job, COMMANDS + b"detach\n")
        session.close()
        with site.step("a node restarts with jobs that wait after= one"):
            restart_with_copies(site, "b", count, site.kinds)
            _until(lambda: api.nodes("name=b/state=up"))
        with site.step("that job succeeds"):
            (site.directory.path / "gate").write_text("")
            first.wait()
        with site.step("the registry restarts, and is asked again"):
            site.restart("root")
            _until(lambda: api.nodes("name=b/state=up"))
        with site.step("info of a query, over a link"):
            assert len(api.jobs("name=q/state=queued")) == count
        with site.step("that node leaves, and joins again"):
            (daemon := site.daemons()["b"]).suspend()
            _until(lambda: api.nodes("name=b/state=down"))
            site.stopped_at["b"] = time.time()
            daemon.resume()
            _until(lambda: api.nodes("name=b/state=up"))
        with site.step("kill, over a link"):
            api.write("proc/query/name=q/ctl", "kill\n")
        assert not api.jobs("name=q/state=queued")


SCENES = {
    here: (
        *("restart", "submit", "ls", "ps", "query", "metrics", "tag", "disciplines", "pass"),
        *("rejoin", "stop", "kill", "history", "release", "retention"),
    ),
    running: ("running",),
    away: ("away",),
}


def _until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=99_990, help="a user may have 100,000")
    parser.add_argument("--kinds", type=int, default=10, help="their different time limits")
    parser.add_argument("--line", choices=["batch", "spot", "inner"], default="batch")
    known = [step for steps in SCENES.values() for step in steps]
    parser.add_argument(
        "steps", nargs="*", help=f"of {', '.join(known)}; by default {', '.join(DEFAULT)}"
    )
    options = parser.parse_args()
    steps = set(known if "all" in options.steps else options.steps or DEFAULT)
    if unknown := steps.difference(known):
        parser.error(f"there is no step {min(unknown)}; they are {', '.join(known)}")
    report, sizes = Report("Stalls of the event loop"), (options.jobs // 10, options.jobs)
    for scene in (it for it, own in SCENES.items() if steps.intersection(own)):
        costs = []
        for count in sizes:
            with Site(count, options.kinds, options.line) as site:
                scene(site, steps)
                costs.append(site.costs)
        for name, many in costs[1].items():
            report.row(f"{name}: longest turn", many.turn_own_s, "s", at_most=LONGEST_S)
            report.row("  most CPU time in one", many.turn_cpu_s, "s")
            report.row("  longest, with waits for a CPU", many.turn_wall_s, "s")
            fewer = costs[0][name]
            few = f"at {sizes[0]:,}", max(fewer.cpu_s, 0.01) / (fewer.jobs or sizes[0])
            bound = GROWTH if many.cpu_s > NOTICEABLE_S else None
            each_s = many.cpu_s / (many.jobs or sizes[1])
            report.row(f"  CPU a job, at {sizes[1]:,}", each_s, "s", peer=few, at_most=bound)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

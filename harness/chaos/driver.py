"""Jobs under random SIGKILLs, SIGSTOPs and partitions. It needs root, for network namespaces.

The seed fixes the jobs and the faults, but not how they interleave.
"""

import itertools
import queue
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from harness.chaos import clients, jobs
from harness.chaos.jobs import MarkingJob, SeenResult
from harness.hosted_cluster import MOUNT, HostedCluster
from uemfs.daemon.local.processes import wait_until

ENTRANCES = ("root", "rack1", "n1", MOUNT)
USERS_PER_ENTRANCE = 6
FAULTS_AT_ONCE = 2
SUBMISSION_TRIES = 20  # so that a kind of job that never gets in is noticed
SETTLE_S = 60
STALL_S = 240  # with no job ending for this long, those under way are taken to hang
REJOIN_S = 10  # after an outage, for a silent link to be dropped and another made

BREACHES = (
    "jobs that hung or gave an error",
    "jobs in an untrue state",
    "jobs started twice",
    "jobs with wrong output",
    "reservations left",
    "processes left",
    "cgroups left",
    "faults of the daemons",
)
HUNG, UNTRUE, TWICE, GARBLED, RESERVED, PROCESSES, CGROUPS, CRASHED = BREACHES


class ChaosPlan(NamedTuple):
    jobs: int = 10_000
    kills: int = 200
    stops: int = 40
    partitions: int = 20
    bulk_kills: int = 6
    bulk_jobs: int = 1000  # in each, beside `jobs`
    seed: int = 1
    lost_after_s: float = 15
    long_share: float = 0.04  # of the outages, those that outlast `lost_after`


class Fault(NamedTuple):
    kind: Literal["kill", "stop", "partition", "bulk kill"]
    victim: str  # of a bulk kill, the server at which its jobs are submitted
    lasts_s: float = 0


class Outage(NamedTuple):
    fault: Fault
    start: float
    end: float


@dataclass
class Findings:
    breaches: dict[str, list[str]] = field(default_factory=lambda: {it: [] for it in BREACHES})
    states: Counter[str] = field(default_factory=Counter)
    retried: int = 0
    lists: int = 0
    submitted_by_jobs: int = 0
    killed_in_bulk: int = 0
    unacknowledged: int = 0


class Chaos:
    def __init__(self, plan: ChaosPlan, cluster: HostedCluster, keep: Path | None = None) -> None:
        self.findings = Findings()
        self._plan, self._cluster, self._keep = plan, cluster, keep
        self._marks = cluster.dir / ".marks"
        self._marks.mkdir()
        self._numbers: queue.Queue[int | None] = queue.Queue(1)
        self._under_way: dict[int, str] = {}
        self._ids: dict[int, str] = {}  # of the latest try at each job
        self._heard: list[tuple[MarkingJob, SeenResult | None]] = []
        self._outages: list[Outage] = []
        self._heard_in_bulk: list[tuple[MarkingJob, SeenResult | None]] = []
        self._bulk_numbers = itertools.count()
        self._locks = {name: threading.Lock() for name in (*cluster.kinds, MOUNT)}
        self._turns = threading.Semaphore(FAULTS_AT_ONCE)

    def run(self) -> None:
        with ExitStack() as stack:
            cluster = self._cluster
            self._apis = {
                name: stack.enter_context(cluster.connect(name, patience_s=clients.PATIENCE_S))
                for name in cluster.kinds
            }
            users = [_thread(self._use, it) for it in ENTRANCES * USERS_PER_ENTRANCE]
            with suppress(queue.Full):
                self._deal(users)
            wait_until(lambda: not self._under_way, STALL_S)
            for _ in range(FAULTS_AT_ONCE):
                self._turns.acquire()
            self._report_hangs()
        for witness, said in self._heard:
            self._judge(witness, said)
            self._count(witness, said)
        for witness, said in self._heard_in_bulk:
            self._judge(witness, said)
            self.findings.killed_in_bulk += said is not None
        self._check_that_nothing_is_left()

    def keep(self, name: str = "") -> None:
        """Copy the logs and states, if they are wanted."""
        if self._keep:
            ignore = shutil.ignore_patterns("mnt", "*socket*")
            with suppress(shutil.Error):  # the daemons run, so a file may go meanwhile
                shutil.copytree(
                    self._cluster.dir, self._keep / name, ignore=ignore, dirs_exist_ok=True
                )

    def _report_hangs(self) -> None:
        """Before the sessions close, which releases the jobs that they hold."""
        if hanging := dict(self._under_way):
            self.keep("hung")
        for number, name in hanging.items():
            job = self._ids.get(number)
            standing = clients.standing(self._apis["root"], job) if job else "it has no id"
            self._breach(HUNG, f"{name} hangs:\n{standing}")

    def _deal(self, users: list[threading.Thread]) -> None:
        """Each fault waits for its turn before a batch of jobs, and so strikes a busy cluster."""
        faults, count = self._draw_faults(), self._plan.jobs
        bounds = (count * it // (len(faults) + 1) for it in range(len(faults) + 2))
        for fault, batch in zip([*faults, None], itertools.pairwise(bounds), strict=True):
            self._turns.acquire()
            try:
                for number in range(*batch):
                    self._numbers.put(number, timeout=STALL_S)
            finally:
                _thread(self._strike, fault)
        for _ in users:
            with suppress(queue.Full):  # that user hangs
                self._numbers.put(None, timeout=1)

    def _draw_faults(self) -> list[Fault]:
        plan, draw = self._plan, random.Random(self._plan.seed)
        servers = itertools.cycle(it for it in ENTRANCES if it != MOUNT)
        faults = [Fault("bulk kill", next(servers)) for _ in range(plan.bulk_kills)]
        for kind, count in (
            ("kill", plan.kills),
            ("stop", plan.stops),
            ("partition", plan.partitions),
        ):
            is_kill, victims = kind == "kill", [*self._cluster.kinds, *[MOUNT] * (kind == "kill")]
            draw.shuffle(victims)
            for victim in itertools.islice(itertools.cycle(victims), count):
                is_long = draw.random() < plan.long_share * (1 if is_kill else 5)
                short_s = draw.uniform(0, 0.5) if is_kill else draw.uniform(1, 7)
                faults.append(Fault(kind, victim, short_s + plan.lost_after_s * is_long))
        draw.shuffle(faults)
        return faults

    def _strike(self, fault: Fault | None) -> None:
        try:
            if fault and fault.kind == "bulk kill":
                self._kill_in_bulk(fault.victim)
            elif fault:
                with self._locks[fault.victim]:
                    began = time.time()
                    self._inflict(fault)
                    self._outages.append(Outage(fault, began, time.time() + REJOIN_S))
        except (OSError, RuntimeError) as error:
            self._breach(CRASHED, str(error))
        finally:
            self._turns.release()

    def _inflict(self, fault: Fault) -> None:
        cluster, victim = self._cluster, fault.victim
        if cluster.running[victim].poll() is not None:
            self._breach(CRASHED, f"{victim} died by itself")
        if fault.kind == "kill":
            cluster.kill(victim)
            time.sleep(fault.lasts_s)
            cluster.restart(victim)
        elif fault.kind == "stop":
            cluster.running[victim].send_signal(signal.SIGSTOP)
            time.sleep(fault.lasts_s)
            cluster.running[victim].send_signal(signal.SIGCONT)
        else:
            cluster.hosts[victim].partition()
            time.sleep(fault.lasts_s)
            cluster.hosts[victim].heal()

    def _kill_in_bulk(self, entrance: str) -> None:
        name = f"bulk{next(self._bulk_numbers)}"
        # The root cannot know of jobs that a node takes while it is cut off, as the manual says.
        killer = entrance if self._cluster.kinds[entrance] == "node" else "root"
        batch = [
            MarkingJob.endless(self._marks / f"{name}-{it}") for it in range(self._plan.bulk_jobs)
        ]
        try:
            self._heard_in_bulk += clients.in_bulk(
                self._apis[entrance], self._apis[killer], batch, name
            )
        except Exception as error:
            self._breach(HUNG, f"{name} by {entrance}: {error!r}")

    def _use(self, entrance: str) -> None:
        while (number := self._numbers.get()) is not None:
            self._under_way[number] = f"job {number} by {entrance}"
            for attempt in range(SUBMISSION_TRIES):
                draw = random.Random(f"{self._plan.seed} {number}")
                witness = MarkingJob.drawn(
                    draw, self._marks / f"{number}-{attempt}", entrance != MOUNT
                )
                self._ids.pop(number, None)
                on_id = partial(self._ids.__setitem__, number)
                try:
                    self._heard.append((witness, self._session(entrance, witness, draw, on_id)))
                except clients.UnacknowledgedError:
                    self._heard.append((witness, None))
                    continue
                except Exception as error:
                    job = self._ids.get(number, "a job")
                    self._breach(HUNG, f"{job}, {witness} by {entrance}: {error!r}")
                break
            else:
                self._breach(HUNG, f"{witness} by {entrance} was never acknowledged")
            del self._under_way[number]

    def _session(
        self, entrance: str, witness: MarkingJob, draw: random.Random, on_id: Callable[[str], None]
    ) -> SeenResult:
        if entrance == MOUNT:
            return clients.by_mount(self._cluster.directory.default_mount, witness, on_id)
        reader = draw.choice([entrance, entrance, "root", "n2"])
        return clients.by_api(self._apis[entrance], self._apis[reader], witness, on_id)

    def _judge(self, witness: MarkingJob, said: SeenResult | None) -> None:
        name = f"{said.info['id'] if said else 'a job'} ({witness.marks.name})"
        if jobs.ran_too_often(witness, said):
            self._breach(TWICE, f"{name}: {dict(witness.marks_left())}")
        if said is None:
            return
        if untruth := jobs.untruth(witness, said) or self._false_blame(said):
            self._breach(UNTRUE, f"{name}: {untruth}")
        if jobs.is_garbled(witness, said):
            self._breach(GARBLED, f"{name}: {len(said.output)} bytes, {said.info['state']}")

    def _count(self, witness: MarkingJob, said: SeenResult | None) -> None:
        findings = self.findings
        if said is None:
            findings.unacknowledged += 1
            return
        findings.states[said.info["state"]] += 1
        findings.retried += bool(said.retried)
        findings.lists += bool(witness.tasks)
        findings.submitted_by_jobs += witness.has_submitter

    def _false_blame(self, said: SeenResult) -> str:
        """An absence is true if outages between that node and the home lasted long enough.

        Time in which the home itself did not run is no absence of a node.
        """
        home = said.info["id"].partition(".")[0]
        registries = [name for name, kind in self._cluster.kinds.items() if kind == "registry"]
        life = range(int(float(said.info["submitted"])), int(float(said.info["ended"])) + 1)
        for nodes, blames_home in (said.absentees, False), (said.deserted, True):
            outages = [
                (start, end)
                for (kind, victim, _), start, end in self._outages
                if victim in (home, *nodes, *registries)
                and (blames_home or victim != home or kind == "partition")
            ]
            away_s = sum(any(start - 1 <= it <= end for start, end in outages) for it in life)
            if nodes and away_s < self._plan.lost_after_s * 0.8:  # reports are a fifth of it apart
                who = f"its home was away from {nodes}" if blames_home else f"{nodes} was away"
                return f"it says that {who}, though outages took {away_s} s"
        return ""

    def _check_that_nothing_is_left(self) -> None:
        cluster = self._cluster
        remains = {
            RESERVED: cluster.unsettled_nodes,
            PROCESSES: cluster.processes_of_jobs,
            CGROUPS: cluster.cgroups_of_jobs,
        }
        for kind, look in remains.items():
            if not wait_until(lambda look=look: not look(), SETTLE_S):
                self._breach(kind, *look())
        self._breach(CRASHED, *(n for n, it in cluster.running.items() if it.poll() is not None))

    def _breach(self, kind: str, *details: str) -> None:
        self.findings.breaches[kind] += details
        for detail in details:
            print(f"{time.strftime('%T')} {kind}: {detail}", file=sys.stderr, flush=True)


def run(plan: ChaosPlan, keep: Path | None = None) -> Findings:
    settings = {"lost_after": f"{plan.lost_after_s}s", "hold_grace": "15s", "kill_grace": "1s"}
    with HostedCluster(nodes=4, cpus=4, racks=2, settings=settings) as cluster:
        chaos = Chaos(plan, cluster, keep)
        try:
            chaos.run()
        finally:
            chaos.keep()
        for log in (*cluster.dir.glob("*/log"), cluster.directory.mount_log):
            traces = log.read_text(errors="replace").split("Traceback (most recent call last)")
            chaos.findings.breaches[CRASHED] += [f"{log}: {it[:3000]}" for it in traces[1:]]
    return chaos.findings


def _thread(work, *arguments) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread

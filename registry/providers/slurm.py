"""Nodes from Slurm: each allocation is a batch job that runs a daemon on each of its nodes."""

import math
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from uemfs.model.units import format_count
from uemfs.registry.providers import programs
from uemfs.registry.providers.interface import (
    MARGIN_S,
    Allocation,
    Declined,
    Granted,
    Need,
    Offer,
    Progress,
    Provider,
    expected,
    unmet,
)
from uemfs.registry.providers.options import Options, Settings
from uemfs.registry.providers.slurm_options import wishes_in
from uemfs.registry.providers.slurm_site import (
    SINFO_FORMAT,
    Host,
    meanings,
    parse_hosts,
    parse_time,
    tags_for,
)

USUAL_TIME_S = 3600.0
LEAVE_S = 30.0  # before Slurm's limit, a daemon ends its jobs and sends their output home
DAEMON_MEM = 128 << 20  # asked for beyond what the jobs want
CLEARING_S = (1.0, 40.0)  # for a job to end by itself; and, with KillWait, after scancel

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"}
# They would filter listings, or make of one job something else.
_FOREIGN = ("SQUEUE_", "SINFO_", "SCANCEL_", "SBATCH_WAIT", "SBATCH_ARRAY", "SBATCH_CLUSTERS")

# The papers travel in the script, so they need no shared disk. The last words of a daemon that
# fails come back in the job's comment, for the same reason.
_SCRIPT = """#!/bin/sh
trap : TERM
said=$({command} 2>&1 <<'PAPERS'
{papers}
PAPERS
) && exit
scontrol update JobId="$SLURM_JOB_ID" Comment="$(printf '%s\\n' "$said" | head -n 3 | paste -sd' ')"
exit 1
"""


class _Job(NamedTuple):
    id: str
    state: str
    reason: str
    comment: str


class Slurm(Provider):
    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._wishes = wishes_in(options)
        self._hosts: list[Host] = []

    def survey(self) -> None:
        listing = run("sinfo", "--all", "--noheader", "--Node", f"--format={SINFO_FORMAT}")
        hosts = parse_hosts(listing)
        chosen = (self._wishes.partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
        found = [it for it in hosts if (it.partition in chosen if chosen[0] else it.is_default)]
        if not found:
            known = ", ".join(sorted({host.partition for host in hosts})) or "none"
            lack = f"no nodes in the partition {chosen[0]}" if chosen[0] else "no default partition"
            raise OSError(0, f"Slurm has {lack}; set `partition` to one of: {known}")
        self._hosts = [host for host in found if host.name not in self._wishes.excluded]

    def offer(self, need: Need) -> Offer:
        wishes = self._wishes
        features, tags, hosts, others = self._choose(need)
        sizes = {key: min(host.sizes[key] for host in hosts) for key in hosts[0].sizes}
        is_whole = need.query.whole or wishes.is_exclusive
        amounts = self._amounts(need, sizes, is_whole)
        minutes = self._minutes(need, max(host.time_s for host in hosts))
        is_whole = is_whole and "cpus" not in self.settings.sizes
        options = ["--exclusive" if is_whole else f"--cpus-per-task={amounts['cpus']}"]
        if mem := amounts.get("mem"):
            options.append(f"--mem={math.ceil(min(mem + DAEMON_MEM, sizes['mem']) / 2**20)}M")
        gpus = f"gpu:{amounts['gpus']}" if amounts.get("gpus") and "gpu" not in wishes.gres else ""
        if gres := ",".join(filter(None, (wishes.gres, gpus))):
            options.append(f"--gres={gres}")
        own = wishes.constraint
        own = f"({own})" if features and "|" in own else own
        if constraint := "&".join(filter(None, (own, *features))):
            options.append(f"--constraint={constraint}")
        if excluded := ",".join((*wishes.excluded, *others)):
            options.append(f"--exclude={excluded}")
        return Offer(amounts, need.nodes, 60 * minutes, tags, options=tuple(options))

    def start(self, allocation: Allocation, papers: bytes) -> str:
        offer, command = allocation.offer, [*self.settings.uem, "node", "--provided"]
        if offer.nodes > 1:
            size = "--whole" if offer.options[0] == "--exclusive" else offer.options[0]
            command = ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", size, *command]
        printed = run(
            *("sbatch", "--parsable", "--chdir=/", "--output=/dev/null", *self._wishes.passed),
            *(f"--job-name={allocation.label}", "--no-requeue", "--no-kill"),
            *(f"--nodes={offer.nodes}", "--ntasks-per-node=1"),
            *(f"--time={round((offer.time_s or 0) / 60)}", *offer.options),
            data=_SCRIPT.format(command=shlex.join(command), papers=papers.decode()).encode(),
        )
        number = printed.strip().rpartition("\n")[2].partition(";")[0]
        _require_name(number, allocation.label)
        return number

    def follow(self, allocations: Sequence[Allocation]) -> Mapping[str, Progress]:
        jobs = _jobs([allocation.label for allocation in allocations], "--states=all")
        return {it.name: _progress(jobs.get(it.label), it.handle) for it in allocations}

    def stop(self, allocation: Allocation) -> None:
        """By name, since Slurm gives out ids again once it has forgotten them."""
        label = allocation.label
        if not _clears(label, CLEARING_S[0]):
            run("scancel", f"--user={os.geteuid()}", f"--name={label}")
            _clears(label, CLEARING_S[1])

    @staticmethod
    def granted() -> Granted:
        variables, time_s = os.environ, math.inf
        job, host = variables["SLURM_JOB_ID"], variables.get("SLURMD_NODENAME", "")
        cpus = int(variables.get("SLURM_CPUS_PER_TASK") or variables["SLURM_CPUS_ON_NODE"])
        per_cpu = cpus * int(variables.get("SLURM_MEM_PER_CPU", 0))
        mem = (int(variables.get("SLURM_MEM_PER_NODE", 0)) or per_cpu) << 20
        with suppress(OSError):  # then what was asked for must do
            time_s = parse_time(run("squeue", "--noheader", f"--jobs={job}", "--format=%L").strip())
        return Granted(
            int(variables.get("SLURM_NODEID", 0)),
            {"cpus": cpus} | ({"mem": mem} if mem else {}),
            {"host": host, "slurm_job": job},
            time_s - LEAVE_S if time_s < math.inf else None,
            f"Slurm job {job} was cancelled or preempted",
        )

    def _choose(self, need: Need) -> tuple[list[str], dict[str, str], list[Host], list[str]]:
        """Features to ask for, the tags that they stand for, the hosts, and those to exclude."""
        query, fault = need.query, ""
        groups: dict[tuple[str, ...], tuple[dict[str, str], dict[str, Host]]] = {}
        misfits: list[Host] = []  # Slurm itself avoids those that are only too small
        for host in self._hosts:
            found = meanings(query, host.features)
            tags = self.settings.tags | tags_for(found.values())
            node = expected(self.settings, Offer(host.sizes, 1, None, tags, host.name), "")
            small = [key for key, size in self.settings.sizes.items() if size > node.total(key)]
            if term := unmet(query, node):
                fault = term
                misfits += [host] * any(it.text == term for it in query.filters)
            elif small:
                fault = fault or f"the provider's `{small[0]}`"
            else:
                groups.setdefault(tuple(sorted(found)), (tags, {}))[1][host.name] = host
        if not groups:
            raise Declined(f"no node of Slurm's has a feature or size for {fault or query}")
        features, (tags, hosts) = max(groups.items(), key=lambda group: len(group[1][1]))
        if len(hosts) < need.nodes:
            raise Declined(f"Slurm has only {format_count(len(hosts), 'node')} that would suit")
        others = {it.name for it in misfits if set(features) <= set(it.features)} - hosts.keys()
        return list(features), tags, list(hosts.values()), sorted(others)

    def _amounts(self, need: Need, sizes: dict[str, int], is_whole: bool) -> dict[str, int]:
        """Room for as many of the jobs as one node holds, unless the settings fix its size."""
        fixed, asked = self.settings.sizes, need.query.amounts
        room = sizes | fixed
        if is_whole:
            return asked | {"cpus": room["cpus"]} | fixed
        fitting = (room[key] // it for key, it in asked.items() if it and key in room)
        jobs = max(1, min(need.jobs, *fitting))
        return {key: jobs * amount for key, amount in asked.items()} | fixed

    def _minutes(self, need: Need, longest_s: float) -> int:
        limit_s = need.time_s + MARGIN_S if need.time_s < math.inf else 0
        time_s = self.settings.time_s
        time_s = max(USUAL_TIME_S, limit_s) if time_s == math.inf else time_s
        return math.ceil(min(time_s, longest_s) / 60)


def run(*argv: str, data: bytes = b"") -> str:
    return programs.run(argv, data, env=environment())


def environment() -> dict[str, str]:
    """Ours, without what tells of a job that the registry itself may be running in."""
    return {
        key: value
        for key, value in os.environ.items()
        if key.startswith(("SLURM_CONF", "SLURM_JWT")) or not key.startswith(("SLURM_", *_FOREIGN))
    }


def _jobs(labels: Sequence[str], *options: str) -> dict[str, _Job]:
    chosen = f"--user={os.geteuid()}", f"--name={','.join(labels)}", *options
    listing = run("squeue", "--all", "--noheader", "--format=%j|%i|%T|%r|%k", *chosen)
    rows = (line.split("|", 4) for line in listing.splitlines())
    return {row[0]: _Job(*row[1:]) for row in rows if len(row) == 5}


def _require_name(number: str, label: str) -> None:
    """A job is found by its name, so one that got another could never be given back."""
    try:
        name = run("squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%j")
    except OSError:
        return  # `follow` will tell
    if name.strip() not in ("", label):
        run("scancel", number)
        raise OSError(
            0, "sbatch took no --job-name; in `options`, a value is missing or stands alone"
        )


def _progress(job: _Job | None, handle: str) -> Progress:
    if job is None:
        return Progress("ended", f"Slurm has forgotten its job {handle}".rstrip())
    if job.state in _WAITING:
        reason = "" if job.reason == "None" else f" ({job.reason})"
        return Progress("waiting", f"Slurm job {job.id} is pending{reason}")
    if job.state in _RUNNING:
        return Progress("running", f"Slurm job {job.id} is {job.state.lower()}")
    state = "CANCELLED or finished" if job.state == "COMPLETING" else job.state
    said = "" if job.comment in ("(null)", "") else f": {job.comment}"
    return Progress("ended", f"Slurm job {job.id} is {state}{said}")


def _clears(label: str, timeout_s: float) -> bool:
    """Whether it leaves Slurm's queue in time."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.02
    while job := _jobs([label]).get(label):
        if time.monotonic() > deadline or job.state in _WAITING:
            return False
        time.sleep(pause_s := 1.5 * pause_s)
    return True

"""Nodes from Slurm: each allocation is a batch job that runs a daemon on each of its nodes."""

import math
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from functools import partial

import msgspec

from uemfs.model.units import format_count
from uemfs.registry.providers import programs, slurm_granted, slurm_jobs
from uemfs.registry.providers.interface import (
    MARGIN_S,
    Allocation,
    Declined,
    Need,
    Offer,
    Oversized,
    Progress,
    Provider,
    expected,
    unmet,
)
from uemfs.registry.providers.options import Options, Settings
from uemfs.registry.providers.slurm_jobs import SqueueJob
from uemfs.registry.providers.slurm_options import sbatch_options
from uemfs.registry.providers.slurm_programs import run
from uemfs.registry.providers.slurm_request import Limits, SbatchRequest, culprits
from uemfs.registry.providers.slurm_site import (
    SINFO_FORMAT,
    SlurmHost,
    meanings,
    parse_hosts,
    tags_for,
)

USUAL_TIME_S = 3600.0
LEAST_TIME_S = 60.0  # for jobs with no limit
SCHEDULING_S = 150.0  # by default Slurm looks at every waiting job once a minute
LEAVING_S = (1.0, 40.0)  # for a job to end by itself; and, with KillWait, after scancel

_FOR_SIZE = re.compile("node configuration is not available|can not be satisfied")

# The join bundle travels in the script, so it needs no shared disk. The last lines of a daemon that
# fails come back in the job's comment, for the same reason. Slurm tells the end since 23.02.
_SCRIPT = """#!/bin/sh
trap : TERM
export SLURM_JOB_END_TIME="${{SLURM_JOB_END_TIME:-$(($(date +%s) + {time_s:.0f}))}}"
said=$({command} 2>&1 <<'PAPERS'
{papers}
PAPERS
) && exit
scontrol update JobId="$SLURM_JOB_ID" Comment="$(printf '%s\\n' "$said" | head -n 3 | paste -sd' ')"
exit 1
"""


class Slurm(Provider):
    granted = staticmethod(slurm_granted.granted)

    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._options = sbatch_options(options, settings.directory)
        self._clusters = (f"--clusters={names}",) if (names := self._options.clusters) else ()
        self._hosts: list[SlurmHost] = []
        self._limits = Limits()
        self._misconfigured_since: dict[str, float] = {}

    def survey(self) -> None:
        columns = f"--format={SINFO_FORMAT}"
        hosts = parse_hosts(run("sinfo", *self._clusters, "--all", "--noheader", "--Node", columns))
        chosen = self._options.partition.split(",")
        found = [it for it in hosts if (it.partition in chosen if chosen[0] else it.is_default)]
        if not found:
            known = ", ".join(sorted({host.partition for host in hosts})) or "none"
            lack = f"no nodes in the partition {chosen[0]}" if chosen[0] else "no default partition"
            raise OSError(0, f"Slurm has {lack}; set `partition` to one of: {known}")
        excluded = set(self._options.excluded)
        self._hosts = [host for host in found if host.name not in excluded]

    def offer(self, need: Need) -> Offer:
        features, tags, hosts, others = self._choose(need)
        request = self._limits.fitted(self._request(need, hosts, self._placing(features, others)))
        return Offer(
            request.amounts,
            request.nodes,
            60 * request.minutes,
            tags,
            options=request.options,
            details=msgspec.to_builtins(request),
        )

    def start(self, allocation: Allocation, papers: bytes) -> str:
        offer, label = allocation.offer, allocation.label
        request = msgspec.convert(offer.details, SbatchRequest)
        is_possible = partial(self._is_possible, label=label)
        seems_possible = is_possible(request)
        if not seems_possible and self._limits.search(request, is_possible):
            raise Oversized(0, "Slurm would not grant so much")
        command = [*self.settings.uem, "node", "--provided"]
        if offer.nodes > 1:
            size = "--whole" if request.is_whole else offer.options[0]
            command = ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", size, *command]
        parts = {"command": shlex.join(command), "papers": papers.decode(), "time_s": offer.time_s}
        script = _SCRIPT.format_map(parts).encode()
        try:
            printed = run("sbatch", "--parsable", *self._arguments(request, label), data=script)
        except programs.Failed as failure:  # a trial overlooks some limits, such as MaxMemPerCPU
            words = str(failure.strerror)
            is_for_size = seems_possible and _FOR_SIZE.search(words)
            if is_for_size and self._limits.rule_out(request, *culprits(words)):
                raise Oversized(0, words) from None
            raise
        number, _, cluster = printed.strip().rpartition("\n")[2].partition(";")
        sent_to = [f"--clusters={cluster}"] if self._clusters and cluster else []
        _require_name(number, label, sent_to)
        return number

    def follow(self, allocations: Sequence[Allocation]) -> Mapping[str, Progress]:
        jobs: dict[str, SqueueJob] = {}
        for clusters in set(map(_clusters_of, allocations)):
            jobs |= slurm_jobs.named([it.label for it in allocations], "--states=all", *clusters)
        running = {label for label, job in jobs.items() if job.progress.stage == "running"}
        held = sum(_cpus(it) for it in allocations if it.label in running)
        return {it.name: self._progress(it, jobs.get(it.label), held) for it in allocations}

    def stop(self, allocation: Allocation) -> None:
        """By name, since Slurm gives out ids again once it has forgotten them."""
        self._misconfigured_since.pop(allocation.name, None)
        if not _leaves_queue(allocation, LEAVING_S[0]):
            chosen = f"--user={os.geteuid()}", f"--name={allocation.label}"
            run("scancel", *_clusters_of(allocation), *chosen)
            _leaves_queue(allocation, LEAVING_S[1])

    def _choose(self, need: Need) -> tuple[list[str], dict[str, str], list[SlurmHost], list[str]]:
        """Features to ask for, the tags that they stand for, the hosts, and those to exclude."""
        query, fault, allowed = need.query, "", set(self._options.allowed)
        groups: dict[tuple[str, ...], tuple[dict[str, str], dict[str, SlurmHost]]] = {}
        unsuitable: list[SlurmHost] = []  # Slurm itself avoids those that are only too small
        for host in self._hosts:
            found = meanings(query, host.features)
            tags = self.settings.tags | tags_for(found.values())
            node = expected(self.settings, Offer(host.sizes, 1, None, tags, host.name), "")
            small = [key for key, size in self.settings.sizes.items() if size > node.total(key)]
            if host.name in need.taken or (allowed and host.name not in allowed):
                unsuitable.append(host)
            elif term := unmet(query, node):
                fault = term
                unsuitable += [host] * any(it.text == term for it in query.filters)
            elif small:
                fault = fault or f"the provider's `{small[0]}`"
            else:
                groups.setdefault(tuple(sorted(found)), (tags, {}))[1][host.name] = host
        if not groups:
            raise Declined(f"no node of Slurm's has a feature or size for {fault or query}")
        features, (tags, hosts) = max(groups.items(), key=lambda group: len(group[1][1]))
        if len(hosts) < need.nodes:
            raise Declined(f"Slurm has only {format_count(len(hosts), 'node')} that would suit")
        others = {it.name for it in unsuitable if set(features) <= set(it.features)} - hosts.keys()
        return list(features), tags, list(hosts.values()), sorted(others)

    def _placing(self, features: list[str], others: list[str]) -> tuple[str, ...]:
        options, own = list(self._clusters), self._options.constraint
        own = f"({own})" if features and "|" in own and "[" not in own else own
        if constraint := "&".join(filter(None, (own, *features))):
            options.append(f"--constraint={constraint}")
        if excluded := ",".join((*self._options.excluded, *others)):
            options.append(f"--exclude={excluded}")
        return tuple(options)

    def _request(
        self, need: Need, hosts: list[SlurmHost], placing: tuple[str, ...]
    ) -> SbatchRequest:
        """Room for as many of the jobs as one node holds, unless the settings fix its size."""
        options, settings, each = self._options, self.settings, need.query.amounts
        sizes = {key: min(host.sizes[key] for host in hosts) for key in hosts[0].sizes}
        is_whole = need.query.whole or options.is_exclusive
        host_cpus = sizes["cpus"] if is_whole and "cpus" not in settings.sizes else 0
        fixed = settings.sizes | ({"gpus": options.gpus} if options.gpus else {})
        room = sizes | fixed
        wanted = [key for key, amount in each.items() if amount and key in room]
        is_packed = not need.query.whole and any(key not in fixed for key in wanted)
        jobs = min(need.jobs, *(room[key] // each[key] for key in wanted)) if is_packed else 1
        least_s = MARGIN_S + (need.time_s if need.time_s < math.inf else LEAST_TIME_S)
        time_s = max(USUAL_TIME_S, least_s) if settings.time_s == math.inf else settings.time_s
        return SbatchRequest(
            each,
            fixed,
            need.nodes,
            host_cpus,
            sizes["mem"],
            options.mib_per_cpu,
            options.gres,
            options.gpus > 0,
            placing,
            least_minutes=math.ceil(least_s / 60),
            minutes=math.ceil(min(time_s, max(host.time_s for host in hosts)) / 60),
            cpus=host_cpus,
            jobs=max(1, jobs),
        )

    def _arguments(self, request: SbatchRequest, label: str) -> list[str]:
        clashing = "--oversubscribe" if request.is_whole else None
        return [
            *("--chdir=/", "--output=/dev/null"),
            *(word for word in self._options.passed if word != clashing),
            *(f"--job-name={label}", "--no-requeue", "--no-kill"),
            *(f"--nodes={request.nodes}", "--ntasks-per-node=1"),
            *(f"--time={request.minutes}", *request.options),
        ]

    def _is_possible(self, request: SbatchRequest, label: str) -> bool:
        try:
            run("sbatch", "--test-only", *self._arguments(request, label), data=b"#!/bin/sh\n")
        except programs.Failed:
            return False
        return True

    def _progress(self, allocation: Allocation, job: SqueueJob | None, held_cpus: int) -> Progress:
        """A job that Slurm keeps waiting for its size makes way for a smaller one."""
        if job is None:
            return Progress("missing", f"Slurm has forgotten its job {allocation.handle}".rstrip())
        progress = job.progress
        if not allocation.offer.details:  # an earlier release asked for it
            return progress
        request, limits = msgspec.convert(allocation.offer.details, SbatchRequest), self._limits
        if progress.stage == "running":
            limits.confirm(request)
        elif job.never_starts or self._stays_misconfigured(allocation, job):
            can_shrink = limits.rule_out(request, *culprits(job.reason))
            words = f"Slurm would never start job {job.id} ({job.reason})"
            return Progress("oversized" if can_shrink else "ended", words)
        elif job.is_over_shared_limit and _cpus(allocation) > held_cpus:  # else it gains little
            can_shrink = limits.rule_out(request, *culprits(job.reason))
            return progress._replace(stage="oversized") if can_shrink else progress
        return progress

    def _stays_misconfigured(self, allocation: Allocation, job: SqueueJob) -> bool:
        """Until its scheduler has had a look, Slurm says this even of a partition that is down."""
        if job.reason != "PartitionConfig" or not job.is_waiting:
            self._misconfigured_since.pop(allocation.name, None)
            return False
        since = self._misconfigured_since.setdefault(allocation.name, time.monotonic())
        return time.monotonic() > since + SCHEDULING_S


def _cpus(allocation: Allocation) -> int:
    return allocation.offer.nodes * allocation.offer.amounts["cpus"]


def _clusters_of(allocation: Allocation) -> tuple[str, ...]:
    """Those that it was sent to, whatever the variables of a later registry say."""
    return tuple(it for it in allocation.offer.options if it.startswith("--clusters="))


def _require_name(number: str, label: str, cluster: Sequence[str]) -> None:
    """A job is found by its name, so one that got another could never be given back."""
    chosen = *cluster, "--states=all", f"--jobs={number}"
    try:
        listing = run("squeue", "--noheader", *chosen, "--format=%A|%j")
    except OSError:
        return  # `follow` will tell
    rows = (line.strip().partition("|") for line in listing.splitlines())
    if any(found == number and name != label for found, _, name in rows):
        run("scancel", *cluster, number)
        raise OSError(
            0, "sbatch took no --job-name; in `options`, a value is missing or stands alone"
        )


def _leaves_queue(allocation: Allocation, timeout_s: float) -> bool:
    """Whether it leaves Slurm's queue in time."""
    deadline, pause_s, label = time.monotonic() + timeout_s, 0.02, allocation.label
    while job := slurm_jobs.named([label], *_clusters_of(allocation)).get(label):
        if time.monotonic() > deadline or job.is_waiting:
            return False
        time.sleep(pause_s := 1.5 * pause_s)
    return True

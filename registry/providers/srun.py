"""Nodes in a Slurm allocation that exists already: a job step on each, with the CPUs granted."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil
from msgspec.structs import replace

from uemfs.config.values import text
from uemfs.model.names import SLURM_ALLOCATION
from uemfs.registry.providers import hostlist, programs, slurm_granted, slurm_programs
from uemfs.registry.providers.hosts import OnHosts
from uemfs.registry.providers.interface import Allocation, Granted, Need, Offer, Progress
from uemfs.registry.providers.options import BadOption, Options, Settings
from uemfs.registry.providers.slurm_site import count_gpus

EXIT_S = 3.0

_REPEATED = re.compile(r"(\d{1,6})(?:\(x(\d{1,6})\))?", re.ASCII)
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.MULTILINE)


def surrounding() -> dict[str, str]:
    """The keys for the allocation that this process is in; none if there is none."""
    variables = os.environ
    if variables.get(SLURM_ALLOCATION, "").rpartition(".")[2] == variables.get("SLURM_JOB_ID"):
        return {}  # our own sbatch made it, and to Slurm its number is another job's
    components = range(int(variables.get("SLURM_HET_SIZE", 0)))  # of a heterogeneous job
    found: dict[str, tuple[int, int]] = {}
    for component, suffix in enumerate([f"_HET_GROUP_{it}" for it in components] or [""]):
        hosts = variables.get(f"SLURM_JOB_NODELIST{suffix}")
        cpus = variables.get(f"SLURM_JOB_CPUS_PER_NODE{suffix}")
        if not (hosts and cpus):
            return {}
        for host, count in zip(hostlist.expand(hosts), _counts(cpus), strict=True):
            found.setdefault(host, (count, component))
    cpus, places = (",".join(map(str, it)) for it in zip(*found.values(), strict=True))
    keys = {"job": variables["SLURM_JOB_ID"], "hosts": ",".join(found), "host_cpus": cpus}
    return keys | ({"host_components": places} if components else {})


class Srun(OnHosts):
    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._job = options.take("job", str, "")
        hosts: list[str] = options.take("hosts", lambda value: hostlist.expand(text(value)), [])
        cpus: list[int] = options.take("host_cpus", lambda value: _counts(str(value)), [])
        places: list[int] = options.take("host_components", lambda value: _counts(str(value)), [])
        if not self._job or not hosts or len(hosts) != len(cpus):
            raise BadOption("", "it needs a `job`, its `hosts`, and `host_cpus` for each of them")
        self.use(hosts)
        self._cpus = dict(zip(hosts, cpus, strict=True))
        self._components = dict(zip(hosts, places, strict=False))
        self._gpus: dict[str, int] = {}
        self._children: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def survey(self) -> None:
        """A job with whole nodes has their GPUs, but its steps get them only if they ask."""
        listing = slurm_programs.run("scontrol", "--details", "show", "job", self._job)
        shares = reversed(_SHARE.findall(listing))  # a host's first component counts
        self._gpus = {it: count_gpus(gres) for on, gres in shares for it in hostlist.expand(on)}

    def offer(self, need: Need) -> Offer:
        offer = super().offer(need)
        return replace(offer, amounts=offer.amounts | {"cpus": self._cpus[offer.host]})

    def start(self, allocation: Allocation, papers: bytes) -> str:
        host = allocation.offer.host
        argv = [
            *("srun", f"--jobid={self._job}", f"--job-name={allocation.label}", "--overlap"),
            *("--nodes=1", "--ntasks=1", f"--nodelist={host}", "--chdir=/", "--export=ALL"),
            f"--cpus-per-task={self._cpus[host]}",
            *([f"--gres=gpu:{self._gpus[host]}"] if self._gpus.get(host) else []),
            *([f"--het-group={self._components[host]}"] if host in self._components else []),
            *(*self.settings.uem, "node", "--provided"),
        ]
        memory = {key: it for key, it in os.environ.items() if key.startswith("SLURM_MEM_PER_")}
        said = tempfile.TemporaryFile()  # noqa: SIM115  (until `stop`)
        child = programs.spawn(argv, said, said, slurm_programs.environment() | memory)
        self._children[allocation.name] = child, said
        assert child.stdin
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(papers)
        return str(child.pid)

    def follow(self, allocations: Sequence[Allocation]) -> Mapping[str, Progress]:
        ended = [allocation.name for allocation in allocations if not _srun_of(allocation)]
        return {name: Progress("ended", f"its srun has ended{self._said(name)}") for name in ended}

    def stop(self, allocation: Allocation) -> None:
        if process := _srun_of(allocation):
            with suppress(psutil.NoSuchProcess):
                if psutil.wait_procs([process], EXIT_S)[1]:
                    process.terminate()  # on which srun kills its step
                    psutil.wait_procs([process], EXIT_S)
        if ours := self._children.pop(allocation.name, None):
            ours[0].poll()
            ours[1].close()

    @staticmethod
    def granted() -> Granted:
        return slurm_granted.granted()._replace(rank=0)

    def _said(self, name: str) -> str:
        words = programs.last_lines(self._children[name][1]) if name in self._children else ""
        return f": {words}" if words else ""


def _counts(text: str) -> list[int]:
    """`72(x2),36` is 72, 72 and 36."""
    counts = []
    for part in text.split(","):
        if not (match := _REPEATED.fullmatch(part.strip())):
            raise ValueError(f"{text!r} is not CPUs per host as Slurm gives them, like 72(x2),36")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _srun_of(allocation: Allocation) -> psutil.Process | None:
    """It outlives a registry, so it need not be our child."""
    with suppress(psutil.Error, ValueError):
        process = psutil.Process(int(allocation.handle))
        if f"--job-name={allocation.label}" in process.cmdline():
            return process
    return None

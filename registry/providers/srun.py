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

from uemfs.registry.providers import hostlist, programs, slurm
from uemfs.registry.providers.hosts import OnHosts
from uemfs.registry.providers.interface import Allocation, Granted, Need, Offer, Progress
from uemfs.registry.providers.options import BadOption, Options, Settings, text

EXIT_S = 3.0

_REPEATED = re.compile(r"(\d{1,6})(?:\(x(\d{1,6})\))?", re.ASCII)


def surrounding() -> dict[str, str]:
    """The keys for the allocation that this process is in; none if there is none."""
    names = {"job": "ID", "hosts": "NODELIST", "host_cpus": "CPUS_PER_NODE"}
    keys = {key: os.environ.get(f"SLURM_JOB_{name}", "") for key, name in names.items()}
    return keys if all(keys.values()) else {}


class Srun(OnHosts):
    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._job = options.take("job", str, "")
        hosts: list[str] = options.take("hosts", lambda value: hostlist.expand(text(value)), [])
        cpus: list[int] = options.take("host_cpus", lambda value: _counts(str(value)), [])
        if not self._job or not hosts or len(hosts) != len(cpus):
            raise BadOption("", "it needs a `job`, its `hosts`, and `host_cpus` for each of them")
        self.use(hosts)
        self._cpus = dict(zip(hosts, cpus, strict=True))
        self._children: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def offer(self, need: Need) -> Offer:
        offer = super().offer(need)
        return replace(offer, amounts=offer.amounts | {"cpus": self._cpus[offer.host]})

    def start(self, allocation: Allocation, papers: bytes) -> str:
        host = allocation.offer.host
        argv = [
            *("srun", f"--jobid={self._job}", f"--job-name={allocation.label}", "--overlap"),
            *("--nodes=1", "--ntasks=1", f"--nodelist={host}", "--chdir=/", "--export=ALL"),
            *(f"--cpus-per-task={self._cpus[host]}", *self.settings.uem, "node", "--provided"),
        ]
        memory = {key: it for key, it in os.environ.items() if key.startswith("SLURM_MEM_PER_")}
        said = tempfile.TemporaryFile()  # noqa: SIM115  (until `stop`)
        child = programs.spawn(argv, said, said, slurm.environment() | memory)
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
        return slurm.Slurm.granted()._replace(rank=0)

    def _said(self, name: str) -> str:
        words = programs.last_words(self._children[name][1]) if name in self._children else ""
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

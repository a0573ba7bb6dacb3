"""What is asked of sbatch for jobs that are alike, and learning how much of that can be had.

sinfo shows more than a job can get: it leaves out what the system keeps, most limits, and the
site's own rules. So they are not modelled, but found out from Slurm's answers.
"""

import math
import re
import threading
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from uemfs.model.resources import Amounts

DAEMON_MIB = 128  # asked for beyond what the jobs want
MEMORY_S = 900.0  # how long a limit is believed, since they change

Size = Literal["minutes", "spare_mib", "cpus", "jobs"]
SIZES: tuple[Size, ...] = "minutes", "spare_mib", "cpus", "jobs"  # the last is cut first

_CULPRITS: dict[str, tuple[Size, ...]] = {  # the first that is found counts
    "Wall|TimeLimit|NodeMinutes": ("minutes",),
    "MaxNode|PartitionNodeLimit": (),
    "MinutesPerJob": ("jobs", "cpus", "minutes"),
    "Mem": ("jobs", "spare_mib"),
    "GRES": ("jobs",),
}


class SbatchRequest(msgspec.Struct, frozen=True):
    """It is stored with its offer, so give a new field a default."""

    each: Amounts  # for one job
    fixed: Amounts  # for a node, however many jobs there are
    nodes: int
    host_cpus: int  # 0 unless all are wanted
    most_mem: int  # of a node
    mib_per_cpu: int  # the user's --mem-per-cpu, which excludes --mem
    gres: str  # the user's
    has_gpus: bool  # that `gres`
    placing: tuple[str, ...]  # options that choose clusters and hosts
    least_minutes: int
    minutes: int
    cpus: int  # of `host_cpus`; a limit may allow no whole host
    jobs: int  # on each node
    spare_mib: int = DAEMON_MIB

    @property
    def amounts(self) -> Amounts:
        packed = {key: self.jobs * amount for key, amount in self.each.items()}
        return packed | ({"cpus": self.cpus} if self.host_cpus else {}) | self.fixed

    @property
    def is_whole(self) -> bool:
        return 0 < self.host_cpus == self.cpus

    @property
    def options(self) -> tuple[str, ...]:
        amounts = self.amounts
        options = ["--exclusive" if self.is_whole else f"--cpus-per-task={amounts['cpus']}"]
        mem = amounts.get("mem", 0)
        mib = mem and math.ceil(min(mem + (self.spare_mib << 20), self.most_mem) / 2**20)
        if self.mib_per_cpu:
            per_cpu = max(self.mib_per_cpu, math.ceil(mib / amounts["cpus"]))
            if self.is_whole and mib > self.mib_per_cpu:
                # The memory suffices only with so many, and the system may keep some of a node's.
                options.append(f"--cpus-per-task={self.cpus}")
            options.append(f"--mem-per-cpu={per_cpu}M")
        elif mib:
            options.append(f"--mem={mib}M")
        gpus = f"gpu:{amounts['gpus']}" if amounts.get("gpus") and not self.has_gpus else ""
        if gres := ",".join(filter(None, (self.gres, gpus))):
            options.append(f"--gres={gres}")
        return *options, *self.placing

    @property
    def kind(self) -> str:
        return repr(replace(self, least_minutes=0, minutes=0, spare_mib=0, cpus=0, jobs=0))

    def size(self, size: Size) -> int:
        return int(getattr(self, size))

    def least(self, size: Size) -> int:
        spare_mib = 0 if self.amounts.get("mem") else self.spare_mib
        least = {"minutes": self.least_minutes, "spare_mib": spare_mib, "jobs": 1}
        least["cpus"] = self.each.get("cpus") or 1
        return min(least[size], self.size(size))

    def resized(self, size: Size, value: int) -> "SbatchRequest":
        return replace(self, **{size: value})


def culprits(reason: str) -> tuple[Size, ...]:
    """What to cut, in turn, when Slurm gives this reason for not starting a job."""
    for pattern, sizes in _CULPRITS.items():
        if re.search(pattern, reason):
            return sizes
    return "jobs", "cpus"


class _Bounds(NamedTuple):
    possible: int
    impossible: int
    until: float


class Limits:
    """For each kind of request, the bounds between which the limit of each size lies."""

    def __init__(self) -> None:
        self._bounds: dict[tuple[str, Size], _Bounds] = {}
        self._searching = threading.Lock()  # a backlog's allocations are all refused at once

    def fitted(self, request: SbatchRequest) -> SbatchRequest:
        """Halfway between the bounds, so that one allocation after another closes in."""
        kind = request.kind
        for size in SIZES:
            if (bounds := self._known(kind, size)) and request.size(size) >= bounds.impossible:
                halfway = (bounds.possible + bounds.impossible) // 2
                value = bounds.possible if size == "spare_mib" else halfway  # not worth a trial
                request = request.resized(size, max(value, request.least(size)))
        return request

    def search(self, request: SbatchRequest, is_possible: Callable[[SbatchRequest], bool]) -> bool:
        """Whether less than this impossible request can be had, which `fitted` then returns."""
        with self._searching:
            if self.fitted(request) != request:
                return True
            found = request
            for size in SIZES:
                found = found.resized(size, request.least(size))
            if found == request or not is_possible(found):
                return False
            for size in SIZES:
                possible, impossible = found.size(size), request.size(size) + 1
                trial = request.size(size)
                while impossible - possible > 1:
                    if is_possible(found.resized(size, trial)):
                        possible = trial
                    else:
                        impossible = trial
                    trial = (possible + impossible) // 2
                found = found.resized(size, possible)
                if possible < request.size(size):
                    self._learn(request.kind, size, possible, impossible)
            return found != request

    def rule_out(self, request: SbatchRequest, *sizes: Size) -> bool:
        """Blame the first of these that can be cut. Returns whether there is one."""
        for size in sizes:
            if (value := request.size(size)) > request.least(size):
                possible, impossible, _ = self._known(request.kind, size) or (0, value, 0)
                impossible = min(impossible, value)
                self._learn(request.kind, size, possible * (possible < impossible), impossible)
                return True
        return False

    def confirm(self, request: SbatchRequest) -> None:
        for size in SIZES:
            bounds, value = self._known(request.kind, size), request.size(size)
            if bounds and bounds.possible < value < bounds.impossible:
                self._bounds[request.kind, size] = bounds._replace(possible=value)

    def _known(self, kind: str, size: Size) -> _Bounds | None:
        bounds = self._bounds.get((kind, size))
        return bounds if bounds and bounds.until > time.monotonic() else None

    def _learn(self, kind: str, size: Size, possible: int, impossible: int) -> None:
        for key in list(self._bounds):
            if not self._known(*key):
                self._bounds.pop(key, None)
        self._bounds[kind, size] = _Bounds(possible, impossible, time.monotonic() + MEMORY_S)

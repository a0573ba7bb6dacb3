"""Finding our batch jobs in squeue's listing, and what their states and reasons mean."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from uemfs.registry.providers.interface import Progress
from uemfs.registry.providers.slurm_programs import run

# REVOKED is left behind in a federation when another of its clusters starts the job.
_RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "REVOKED"}
_ENDED = {
    *("COMPLETING", "STAGE_OUT", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "SPECIAL_EXIT"),
}
# Slurm accepts a job that is over one of these limits, and never starts it.
_NEVER = re.compile(
    r"\w*Max\w+Per(Job|Node)(Limit)?|MaxMemPerLimit|Partition(Time|Node)Limit|BadConstraints"
)
# Other jobs count towards these too, so they may pass.
_SHARED = re.compile(r"\w*(Grp|Max)(Cpu|CPU|Mem|GRES|Billing)\w*")


class SqueueJob(NamedTuple):
    id: str
    state: str
    reason: str
    comment: str

    @property
    def is_waiting(self) -> bool:
        """Also in a state that a later Slurm has added: it is no reason to give a job up."""
        return self.state not in _RUNNING and self.state not in _ENDED

    @property
    def never_starts(self) -> bool:
        return self._waits_for(_NEVER)

    @property
    def is_over_shared_limit(self) -> bool:
        return self._waits_for(_SHARED)

    @property
    def progress(self) -> Progress:
        if self.is_waiting:
            reason = "" if self.reason == "None" else f" ({self.reason})"
            return Progress("waiting", f"Slurm job {self.id} is pending{reason}")
        if self.state in _RUNNING:
            state = "on another cluster" if self.state == "REVOKED" else self.state.lower()
            return Progress("running", f"Slurm job {self.id} is {state}")
        state = "CANCELLED or finished" if self.state == "COMPLETING" else self.state
        said = "" if self.comment in ("(null)", "") else f": {self.comment}"
        return Progress("ended", f"Slurm job {self.id} is {state}{said}")

    def _waits_for(self, reasons: re.Pattern[str]) -> bool:
        return self.state == "PENDING" and bool(reasons.fullmatch(self.reason))


def named(labels: Sequence[str], *options: str) -> dict[str, SqueueJob]:
    """In a federation a job has a row for each cluster, and the one that has it counts."""
    chosen = f"--user={os.geteuid()}", f"--name={','.join(labels)}", *options
    listing = run("squeue", "--all", "--sibling", "--noheader", "--format=%j|%i|%T|%r|%k", *chosen)
    rows = (line.split("|", 4) for line in listing.splitlines())
    jobs = [(row[0], SqueueJob(*row[1:])) for row in rows if len(row) == 5]
    return dict(sorted(jobs, key=lambda row: _rank(row[1])))


def _rank(job: SqueueJob) -> tuple[bool, ...]:
    return job.state != "REVOKED", job.state in _RUNNING, job.is_waiting, not job.never_starts

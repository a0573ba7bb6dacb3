"""What Slurm has granted on the node that this runs on."""

import math
import os
import time
from contextlib import suppress

from uemfs.registry.providers.interface import Granted
from uemfs.registry.providers.slurm_programs import run
from uemfs.registry.providers.slurm_site import SINFO_FORMAT, parse_hosts, parse_time

LEAVE_S = 30.0  # before Slurm's limit, a daemon ends its jobs and sends their output home
ASKING_S = 10.0  # a busy controller must not keep a node from joining


def granted() -> Granted:
    variables = os.environ
    job, host = variables["SLURM_JOB_ID"], variables.get("SLURMD_NODENAME", "")
    sizes = {"cpus": int(variables.get("SLURM_CPUS_PER_TASK") or variables["SLURM_CPUS_ON_NODE"])}
    if (gpus := _gpus(host)) is not None:
        sizes["gpus"] = gpus
    for unit, count in ("GPU", gpus or 0), ("CPU", sizes["cpus"]), ("NODE", 1):
        if mem := count * int(variables.get(f"SLURM_MEM_PER_{unit}", 0)):
            sizes["mem"] = mem << 20
    left_s = _time_left_s(job)
    return Granted(
        int(variables.get("SLURM_NODEID", 0)),
        sizes,
        {"host": host, "slurm_job": job},
        left_s - LEAVE_S if left_s < math.inf else None,
        f"Slurm job {job} was cancelled or preempted",
    )


def _gpus(host: str) -> int | None:
    """None if Slurm does not hand out this host's GPUs, which are then there for any job."""
    if count := os.environ.get("SLURM_GPUS_ON_NODE"):
        return int(count)
    if ids := os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
        return len(ids.split(","))
    with suppress(OSError):
        chosen = "--all", "--noheader", "--Node", f"--nodes={host}", f"--format={SINFO_FORMAT}"
        hosts = parse_hosts(run("sinfo", *chosen, timeout_s=ASKING_S))
        if hosts and not hosts[0].sizes["gpus"]:
            return None
    return 0


def _time_left_s(job: str) -> float:
    """The id of an array's last task, or of a first component, lists the others too."""
    with suppress(OSError):
        chosen = "--noheader", f"--jobs={job}", "--format=%A|%L"
        for line in run("squeue", *chosen, timeout_s=ASKING_S).splitlines():
            number, _, left = line.strip().partition("|")
            if number == job and left != "INVALID":  # which is a time below zero
                return parse_time(left)
    return float(os.environ.get("SLURM_JOB_END_TIME", math.inf)) - time.time()

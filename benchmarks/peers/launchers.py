"""Other ways to run many copies of a command. They discard its output, which uemfs keeps.

Each is a context manager that takes a number of slots and gives a `Launch`. Starting daemons is
not timed. They need cc, Debian's parallel, and the `benchmarks` extra; see also `slurm.py`.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.report import seconds
from harness.slurm import PrivateSlurm

Launch = Callable[[Sequence[str], int], float]  # the seconds that so many copies take

TRUE = ["/bin/true"]
HYPERQUEUE = "HyperQueue (embedded)"

_HERE = Path(__file__).parent


@contextmanager
def floor_program() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["cc", "-O2", "-o", f"{directory}/floor", _HERE / "floor.c"], check=True)
        yield f"{directory}/floor"


@contextmanager
def floor(slots: int) -> Iterator[Launch]:
    with floor_program() as program:
        yield lambda argv, count: _timed([program, str(count), str(slots), "1", "quiet", *argv])


@contextmanager
def xargs(slots: int) -> Iterator[Launch]:
    # With -I it adds no argument, which would make `true` set up a locale.
    yield lambda argv, count: _timed(["xargs", f"-P{slots}", "-I{}", *argv], count)


@contextmanager
def parallel(slots: int) -> Iterator[Launch]:
    options = ["--will-cite", "--ungroup", f"-j{slots}", "-N0"]
    yield lambda argv, count: _timed(["parallel", *options, *argv], count)


@contextmanager
def hyperqueue(slots: int) -> Iterator[Launch]:
    """The copies are the tasks of one job."""
    with hyperqueue_host(slots) as run:
        yield lambda argv, count: run(argv, 1, count, 0.01)


@contextmanager
def hyperqueue_host(slots: int) -> Iterator[Callable[[Sequence[str], int, int, float], float]]:
    """Times a command, given the jobs, the tasks of each, and the seconds between polls."""
    setup = 'echo localhost > /proc/sys/kernel/hostname; ip link set lo up; exec "$@"'
    host = [sys.executable, "-P", str(_HERE / "hq_host.py"), str(slots)]
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "sh", "-ec", setup, "sh", *host],
        env=os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def run(*request: object) -> float:
            print(json.dumps(request), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield run


@contextmanager
def dask_client(slots: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    quiet = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    quiet |= {"scheduler_kwargs": {"dashboard": False}, "silence_logs": 50}
    with (
        LocalCluster(n_workers=slots, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def dask(slots: int) -> Iterator[Launch]:
    with dask_client(slots) as client:
        yield lambda argv, count: seconds(
            lambda: client.gather(
                client.map(subprocess.check_call, [tuple(argv)] * count, pure=False)
            )
        )


@contextmanager
def slurm_steps(slots: int) -> Iterator[Launch]:
    """Steps in an allocation that is made beforehand."""
    with PrivateSlurm(1, slots) as slurm:
        slurm.run("salloc", "-Q", "--no-shell", f"-n{slots}")
        job = slurm.run("squeue", "-ho%i").strip()
        srun = ["srun", "-Q", f"--jobid={job}", "--overlap", "--exact", "-N1", "-n1"]

        def launch(argv: Sequence[str], count: int) -> float:
            with slurm.inside():
                return _timed(["xargs", f"-P{slots}", "-I{}", *srun, *argv], count)

        yield launch


@contextmanager
def slurm_array(slots: int) -> Iterator[Launch]:
    """Its end is found with squeue, since `sbatch --wait` backs off for many seconds."""
    with PrivateSlurm(1, slots) as slurm:

        def run(argv: Sequence[str], count: int) -> None:
            options = ["--parsable", "-o", os.devnull, f"--array=1-{count}"]
            job = slurm.run("sbatch", *options, "--wrap", f"exec {shlex.join(argv)}").strip()
            while slurm.run("squeue", "-ho%i", "-j", job):
                time.sleep(0.1)
            if slurm.run("squeue", "-ho%i", "-j", job, "-tF,NF,CA,TO,OOM"):
                raise RuntimeError("a job of the array failed")

        yield lambda argv, count: seconds(lambda: run(argv, count))


def _timed(argv: Sequence[str], lines: int = 0) -> float:
    return seconds(lambda: subprocess.run(argv, input=b"x\n" * lines, check=True))

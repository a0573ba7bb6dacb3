"""An all-reduce on four MPICH ranks across two nodes, from start to end, beside mpiexec."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.report import Report, medians, seconds
from harness.cluster import UEM, Cluster

SOURCE = Path(__file__).parent.parent / "examples/allreduce.c"
# Two "hosts", each with a proxy of its own, as on two nodes; but with no ssh to wait for.
MPIEXEC = ["mpiexec.mpich", "-launcher", "fork", "-hosts", "127.0.0.1:2,127.0.0.2:2", "-n", "4"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    report = Report("Four ranks on two nodes")
    os.environ["UCX_NET_DEVICES"] = "lo"
    with Cluster("cpus=2", "cpus=2", mount=False) as cluster, cluster.connect() as api:
        program = str(cluster.dir / "allreduce")
        subprocess.run(["mpicc.mpich", "-O2", "-o", program, SOURCE], check=True)

        def check(output: bytes) -> None:
            if output.count(b"sum 10\n") != 4:
                raise RuntimeError(f"the ranks printed {output!r}")

        def run(*launcher: str) -> None:
            options = {"env": cluster.environment, "stdin": subprocess.DEVNULL}
            check(subprocess.check_output([*launcher, program], **options))

        def through_api() -> None:
            with api.allocate("num=2/cpus=2") as job:
                job.ctl("procs", "2")
                job.ctl("mpi")
                job.exec(program)
                check(job.stdout())
                job.wait()

        uem_run = UEM, "run", "--mpi", "--on", "num=2", "--procs", "2"
        times = medians(
            {
                "mpiexec": lambda: seconds(lambda: run(*MPIEXEC)),
                "uem run --mpi": lambda: seconds(lambda: run(*uem_run)),
                "the verb mpi, through the API": lambda: seconds(through_api),
            },
            rounds,
        )
    peer = "mpiexec", times.pop("mpiexec")
    for name, figure in times.items():
        report.row(name, figure, "s", peer=peer, at_most=1)
    return report.status


if __name__ == "__main__":
    sys.exit(main())

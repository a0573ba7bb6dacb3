"""One command on each of 64 real node daemons, its output collected, beside `srun -N64`.

Both clusters are up at once, and the ways of launching take turns.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.report import Report, medians
from harness.cluster import UEM, Cluster
from harness.slurm import PrivateSlurm


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fanout", description=__doc__)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--racks", type=int, default=0, help="registries between root and nodes")
    parser.add_argument("--rounds", type=int, default=20, help="commands of each kind")
    options = parser.parse_args()
    nodes, on = options.nodes, f"num={options.nodes}"
    report = Report(f"One command on {nodes} nodes")

    def timed(run: Callable[[], bytes]) -> float:
        began = time.perf_counter()
        output = run()
        elapsed_s = time.perf_counter() - began
        if sorted(output.decode().split()) != sorted(slurm.names):  # both call them n1, n2, ...
            raise RuntimeError(f"not every node answered once: {output!r}")
        return elapsed_s

    def program(*argv: str, **options: object) -> float:
        return timed(lambda: subprocess.check_output(argv, stdin=subprocess.DEVNULL, **options))

    def srun() -> float:
        with slurm.inside():
            return program("srun", "-Q", f"-N{nodes}", "printenv", "SLURMD_NODENAME")

    command = ["printenv", "UEM_NODE"]
    with (
        Cluster(nodes=nodes, racks=options.racks, mount=False) as cluster,
        PrivateSlurm(nodes) as slurm,
        cluster.connect() as api,
    ):
        env = cluster.environment
        ours = {
            "by uem run": lambda: program(UEM, "run", "--on", on, "--", *command, env=env),
            "through the Python API": lambda: timed(lambda: api.run(command, on=on).stdout),
        }
        first_s = ours["by uem run"]()
        times = medians({"srun": srun} | ours, options.rounds, pause_s=0.5)
    for name in ours:
        report.row(name, times[name], "s", peer=("srun", times["srun"]), at_most=1)
    report.row("by uem run, the first in a new cluster", first_s, "s")
    return report.status


if __name__ == "__main__":
    sys.exit(main())

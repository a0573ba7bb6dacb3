"""Fan-out of lines by `uem push`, beside `parallel --pipe --round-robin`.

Both read one file with `cat` and deal its lines to the same number of copies of the same
command, and the copies' counts must add up. Each is timed from its start to its exit.
"""

import argparse
import os
import random
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.report import Report, medians, seconds
from harness.cluster import UEM, Cluster

WORKER = "wc -l"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pushing", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--width", type=int, default=4, help="copies of the command")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    width = options.width
    report = Report(f"{options.megabytes} MB of lines to {width} x `{WORKER}`")
    nodes = [f"name=n{number} cpus={width + 2}" for number in range(width)]
    with tempfile.TemporaryDirectory() as scratch, Cluster(*nodes, mount=False) as cluster:
        lines = _write_lines(path := Path(scratch, "lines"), options.megabytes)
        source = f"cat {shlex.quote(str(path))}"
        ours = [UEM, "push", "-c", f"{source} |<[{width}] {WORKER}", "--on"]
        theirs = f"{source} | parallel --will-cite --pipe --round-robin -j {width} {WORKER}"
        ways = {
            "parallel": ["sh", "-c", theirs],
            "on one node, as parallel is": [*ours, "num=1"],
            f"over {width} nodes, through TLS": [*ours, f"num={width}"],
        }

        def run(argv: list[str]) -> None:
            output = subprocess.check_output(
                argv, stdin=subprocess.DEVNULL, env=cluster.environment
            )
            counts = list(map(int, output.split()))
            if len(counts) != width or sum(counts) != lines:
                raise RuntimeError(f"{argv} counted {counts}, not {lines} in all")

        trials = {name: partial(seconds, partial(run, argv)) for name, argv in ways.items()}
        rates = {
            name: options.megabytes / it for name, it in medians(trials, options.rounds).items()
        }
    peer = "parallel", rates.pop("parallel")
    for name, rate in rates.items():
        report.row(name, rate, "MB/s", peer=peer, at_least=1)
    return report.status


def _write_lines(path: Path, megabytes: int) -> int:
    """Lines of 60 bytes on average. The result is their number."""
    chance = random.Random(1)
    lines = (chance.randbytes(chance.randrange(10, 50)).hex() for _ in range(20_000))
    megabyte = "\n".join(lines).encode()[: 10**6 - 1] + b"\n"
    with path.open("wb") as file:
        file.writelines([megabyte] * megabytes)
        os.fsync(file.fileno())  # or the writing back would disturb the first trials
    return megabyte.count(b"\n") * megabytes


if __name__ == "__main__":
    sys.exit(main())
